"""A seeded run of many events through faults of every kind, and its checker."""
