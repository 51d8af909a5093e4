"""``RedisStore``: one command, or one script from ``lua/``, for each atomic operation."""
