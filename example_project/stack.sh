#!/usr/bin/env bash
# Web, worker and beat together. When one ends, or on Ctrl-C, all do.
set -eu
: "${CELERY_BROKER_URL:?set it to a broker, such as redis://127.0.0.1:6379/0}"

"$BIN/python" manage.py migrate --verbosity 0
"$BIN/python" manage.py demo_admin
trap 'kill $(jobs -p) 2>/dev/null; wait' EXIT
trap 'exit 0' INT TERM
"$BIN/gunicorn" --workers 2 --threads 16 --bind "127.0.0.1:$PORT" example_project.wsgi &
"$BIN/celery" --app example_project worker --concurrency 4 &
"$BIN/celery" --app example_project beat &
wait -n
