import pytest

from chat_state import TranscriptsConfig
from tests.reruns.flaky import Flaky
from tests.support.events import mention


@pytest.fixture
def flaky(make_channel):
    """Dispatches "q1" to a handler that raises ``Flaky``, and returns the channel."""

    def run(handler, **options):
        channel = make_channel(**{"transcripts": TranscriptsConfig()} | options)
        channel.on_message(handler)
        with pytest.raises(Flaky):
            channel.dispatch(mention("q1"))
        return channel

    return run
