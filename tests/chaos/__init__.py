"""A seeded run of many events through workers that are killed and frozen, and its checker."""
