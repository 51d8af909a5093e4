import pytest

from chat_state import Retry, TranscriptsConfig
from chat_state.contrib.pages import feed
from tests.web.pages import User, urlconf


def by_header(request):
    return request.headers["X-User"]


@pytest.fixture(autouse=True)
def no_open_streams():
    """A stream that an earlier test has left unread would count against the limits."""
    for reader in [*feed._readers]:
        reader.close()


@pytest.fixture
def make_site(make_channel, settings):
    def make(urls=None, **options):
        """``urls`` has the options of ``web.urls``."""
        defaults = {"delivery": "background", "concurrency": "serial", "retry": Retry(delay=0)}
        bot = make_channel(**defaults | {"transcripts": TranscriptsConfig()} | options)
        settings.ROOT_URLCONF = urlconf(bot, **{"identify": by_header} | (urls or {}))
        settings.MIDDLEWARE = ["django.middleware.gzip.GZipMiddleware"]
        return bot

    return make


@pytest.fixture
def ann():
    return User()
