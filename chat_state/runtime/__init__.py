"""Policy, written once for all stores: no SQL and no Redis."""
