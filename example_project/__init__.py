import os

if os.environ.get("CELERY_BROKER_URL"):
    from example_project.celery import app as celery_app  # noqa: F401
