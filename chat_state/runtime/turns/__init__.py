"""The turn engine. It gets all that it needs as a ``Setup``, and does not know ``Channel``."""
