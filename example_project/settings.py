"""With no environment variables: SQLite, and turns that run in the web process."""

import os
from pathlib import Path
from typing import Any

from example_project.environment import database_from_url

ROOT = Path(__file__).resolve().parent.parent
env = os.environ.get

# The built-in key is public, so it only ever serves this machine.
DEBUG = not env("SECRET_KEY")
SECRET_KEY = env("SECRET_KEY") or "django-insecure-example-project"
ALLOWED_HOSTS = ["127.0.0.1", "localhost", *([] if DEBUG else env("ALLOWED_HOSTS", "").split())]

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "chat_state",
    "example_project.support",
]

DATABASES = {"default": database_from_url(env("DATABASE_URL") or f"sqlite:///{ROOT}/db.sqlite3")}
if "sqlite" in DATABASES["default"]["ENGINE"]:
    DATABASES["default"]["OPTIONS"] = {"transaction_mode": "IMMEDIATE", "timeout": 20}

CACHES: dict[str, Any] = {"default": {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"}}
if REDIS_URL := env("REDIS_URL", ""):
    CACHES["chat_state"] = {
        "BACKEND": "django_redis.cache.RedisCache",
        "LOCATION": REDIS_URL,
    }
    CHAT_STATE = {"default": {"BACKEND": "chat_state.stores.RedisStore"}}

CELERY_BROKER_URL = env("CELERY_BROKER_URL")
CELERY_WORKER_PREFETCH_MULTIPLIER = 1
# Together these let a worker keep its connection. Celery alone closes it after every task.
CELERY_DB_REUSE_MAX = 1000
DATABASES["default"]["CONN_MAX_AGE"] = 600 if CELERY_BROKER_URL else 0

# As pydantic-ai names it, such as "anthropic:claude-sonnet-4-5". Without one, a script answers.
AGENT_MODEL = env("AGENT_MODEL", "")
# The script's pause before it answers. Each word then takes an eighth of it.
THINKING_SECONDS = float(env("THINKING_SECONDS", "0.6"))

SLACK_BOT_TOKEN = env("SLACK_BOT_TOKEN", "")
SLACK_SIGNING_SECRET = env("SLACK_SIGNING_SECRET", "")
SLACK_API_URL = env("SLACK_API_URL", "https://slack.com/api/")
TELEGRAM_BOT_TOKEN = env("TELEGRAM_BOT_TOKEN", "")
TELEGRAM_BOT_USERNAME = env("TELEGRAM_BOT_USERNAME", "")
TELEGRAM_SECRET_TOKEN = env("TELEGRAM_SECRET_TOKEN", "")
TELEGRAM_API_URL = env("TELEGRAM_API_URL", "https://api.telegram.org")

MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {"console": {"class": "logging.StreamHandler", "level": "WARNING"}},
    # Under WSGI an idle chat page polls, which would scroll the admin's password off the screen.
    "loggers": {"django.server": {"handlers": ["console"], "propagate": False}},
}
ROOT_URLCONF = "example_project.urls"
STATIC_URL = "/static/"
TIME_ZONE = "UTC"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
