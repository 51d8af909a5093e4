import pytest

from chat_state import Retry, TranscriptsConfig
from tests.web.pages import User, urlconf


@pytest.fixture
def make_site(make_channel, settings):
    def make(**options):
        defaults = {"delivery": "background", "concurrency": "serial", "retry": Retry(delay=0)}
        bot = make_channel(**defaults | {"transcripts": TranscriptsConfig()} | options)
        settings.ROOT_URLCONF = urlconf(bot, identify=lambda request: request.headers["X-User"])
        settings.MIDDLEWARE = ["django.middleware.gzip.GZipMiddleware"]
        return bot

    return make


@pytest.fixture
def ann():
    return User()
