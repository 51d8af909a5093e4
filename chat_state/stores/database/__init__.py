"""``DatabaseStore``: its own keys through the ORM, and records through ``backend``."""
