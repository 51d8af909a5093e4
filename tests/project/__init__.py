"""A small site for tests that start gunicorn, uvicorn or Celery. Its settings define its bots."""
