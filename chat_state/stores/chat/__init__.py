"""The rules for each kind of a channel's records, written once for every backend."""
