"""The logic of channels and turns, written once for all stores: it has no SQL and no Redis."""
