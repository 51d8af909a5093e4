"""All of a channel's content goes through the codec's two functions, both ways."""

import os
import sys
from base64 import b64decode, b64encode

import pytest

from chat_state import Retry, TranscriptsConfig
from chat_state.stores import codec
from chat_state.testing import advance
from tests.operations.test_user_data import everything_stored
from tests.support.backends import DURABLE
from tests.support.events import click, mention, texts

pytestmark = pytest.mark.backends(*DURABLE)


@pytest.fixture(autouse=True)
def disguised(monkeypatch):
    """As with encryption, no text is stored in the same way twice."""
    replacements = {
        "to_stored": lambda text: b64encode(os.urandom(3) + text.encode()).decode(),
        "from_stored": lambda text: text and b64decode(text, validate=True)[3:].decode(),
    }
    for name, replacement in replacements.items():
        original = getattr(codec, name)
        for module in [m for path, m in sys.modules.items() if path.startswith("chat_state")]:
            if vars(module).get(name) is original:
                monkeypatch.setattr(module, name, replacement)


def test_a_bot_runs_and_its_words_are_nowhere_in_the_store(make_bot, backend, store):
    word, tokens, heard = f"word of {store.key_prefix}", {}, []
    bot = make_bot(transcripts=TranscriptsConfig(), retry=Retry(attempts=1), debounce=1)
    bot.on_timer("ring")(lambda thread, timer: heard.append(timer.data))
    bot.on_action("pay")(lambda thread, action: heard.append(action.data))
    bot.on_failure(lambda thread, failure: heard.append(word in failure.error and word))

    @bot.on_message
    def answer(thread, message):
        thread.subscribe()
        thread.set_state([*(thread.state() or []), thread.once("draft", lambda: message.text)])
        thread.transcript.append(word, data=word)
        thread.schedule("ring", word, after=100)
        tokens.update(thread.approval("pay", word, choices=["yes"], timeout=1000))
        assert thread.attempt > 1, word

    bot.dispatch(mention(word, id="1")), bot.dispatch(mention(word, id="2")), advance(bot, 1)
    assert word in bot.failed()[0].error and word in str(bot.export_user("web:U1")["turns"])
    assert word not in everything_stored(backend, store)
    bot.retry_failed(), bot.dispatch(click(tokens["yes"])), advance(bot, 100)
    assert (heard, bot.thread("c").state()) == ([word] * 3, [word])
    assert texts(bot.transcripts.list("web:U1")) == [word] * 3
