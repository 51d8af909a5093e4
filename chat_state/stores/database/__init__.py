"""``DatabaseStore``: one portable ORM implementation, and PostgreSQL's shortcuts through it."""
