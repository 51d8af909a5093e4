"""Writes the schedule file as a beat that had started 61 minutes ago would have."""

import sys
from datetime import timedelta

from celery.beat import Service

from tests.project.celery import app

app.loader.import_default_modules()
earlier = app.now() - timedelta(minutes=61)
app.now = lambda: earlier
Service(app, schedule_filename=sys.argv[1]).scheduler.close()
