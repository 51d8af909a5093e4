import pytest

from chat_state import Retry, TranscriptsConfig
from tests.platforms.chats import Chat


@pytest.fixture(params=["slack", "slack async", "telegram", "telegram async"])
def chat(request, api, make_bot, quick_pace):
    bot = make_bot(transcripts=TranscriptsConfig(), retry=Retry(delay=10))
    yield Chat(request.param.split()[0], "async" in request.param, api, bot)
    assert (api.pings, api.too_fast) == ([], 0)
