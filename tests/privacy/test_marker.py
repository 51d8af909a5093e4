"""One unique word goes through every feature, and is then looked for in all that is stored."""

import json
import logging
import random
import threading
from base64 import b64decode
from functools import partial
from uuid import uuid4

import pytest
from django.core.management import call_command

from chat_state import File, Notice, Retry, TranscriptsConfig
from chat_state.exceptions import LeaseLost, RetryLater
from chat_state.process.threads import helper_pool
from chat_state.runtime.upkeep.users import UserData
from chat_state.testing import advance
from tests.support.events import click, mention

pydantic_ai = pytest.importorskip("pydantic_ai")
pytestmark = pytest.mark.quick_for(["postgres"], ["mariadb"], ["redis"], ["memory"])


class Story:
    """It leaves a turn of every status, each in a private conversation of one user."""

    def __init__(self, make_bot, seed):
        from pydantic_ai.models.test import TestModel

        from chat_state.contrib.pages.outlet import PageOutlet
        from chat_state.contrib.pydantic_ai import stream

        self.word, self.actor, self.rng = f"word{uuid4().hex}", uuid4().hex, random.Random(seed)
        word, self.tokens, self.is_mended = self.word, {}, False
        self.bot = bot = make_bot(
            transcripts=TranscriptsConfig(), debounce=1, retry=Retry(attempts=2, delay=1)
        )
        bot.add_outlet("page:", PageOutlet)
        agent = pydantic_ai.Agent(TestModel())
        agent.tool_plain(name="look_up")(lambda: word)

        @bot.on_message
        async def answer(thread, message):
            await thread.asubscribe()
            await thread.aset_state([await thread.astate(), message.text])
            await thread.aonce("step", lambda: word)
            await thread.aschedule("ring", word, after=10**6)
            self.tokens[message.data[0]] = await thread.aapproval(
                "pay", word, choices=["yes"], allowed=["boss"], anywhere=True, timeout=10**6
            )
            await thread.areply(stream(thread, agent, message))
            self.end(message.data[0])

        bot.on_action("pay")(lambda thread, action: self.end("failure"))
        bot.on_notice("done")(lambda thread, notice: thread.reply(notice.data))
        bot.on_failure(lambda thread, failure: thread.reply(failure.event.data[1]))

    def end(self, feature):
        if feature in ("failure", "outage") and not self.is_mended:
            raise RetryLater(1000) if feature == "outage" else OSError(self.word)

    def say(self, feature, **fields):
        fields = {"conversation": f"page:{self.actor}:{feature}", "id": uuid4().hex} | fields
        data, who = [feature, self.word], {"actor": self.actor, "is_private": True}
        self.bot.dispatch(mention(self.word, data=data, **who, **fields))
        return fields["conversation"]

    def tell(self):
        bot = self.bot
        for feature in self.rng.sample(["burst", "failure", "outage", "notice", "approval"], 5):
            key = self.say(feature)
            if feature in ("burst", "failure"):
                self.say(feature)
            advance(bot, 10)
            if feature == "notice":
                bot.dispatch(Notice(id="n", conversation=key, name="done", data=self.word))
                bot.edit_message(key, "yet to come", self.word)
            elif feature == "approval":
                token = self.tokens[feature]["yes"]
                bot.dispatch(click(token, actor="boss", conversation="office", data=[0, "no"]))
                advance(bot, 10)
        self.say("waiting", files=[File(name=self.word)])
        return self


@pytest.fixture
def story(make_bot):
    return lambda seed=1: Story(make_bot, seed).tell()


def test_with_encryption_the_word_is_nowhere(story, store, raw, use_keys, new_key, caplog):
    use_keys(new_key())
    caplog.set_level(logging.DEBUG, "chat_state")
    told = story()
    store.set("value", told.word), store.list_append("l", told.word), store.enqueue("q", told.word)
    assert told.word not in raw() and told.word not in caplog.text
    assert [store.get("value"), *store.list_range("l"), store.dequeue("q")] == [told.word] * 3
    assert len(told.bot.failed()) == 2 and all(told.word in t.error for t in told.bot.failed())
    assert told.word in json.dumps(told.bot.export_user(f"web:{told.actor}")["conversations"])


@pytest.mark.backends("postgres")
def test_the_word_is_in_no_span_or_metric(story, children, tape):
    from tests.operations.test_telemetry import observed

    tree, _, everything = observed(children, lambda: tape.add("word", story().word))
    [[word]] = tape.read("word")
    assert ("chat_state.step", "chat_state.attempt") in tree and word not in everything


@pytest.mark.backends("postgres")
def test_the_word_is_in_no_broker_message(make_channel, broker, use_keys, new_key):
    import redis

    use_keys(new_key())
    told = Story(partial(make_channel, delivery="celery", concurrency="serial"), 4).tell()
    with redis.Redis.from_url(broker.url) as client:
        messages = [json.loads(each) for each in client.lrange("celery", 0, -1)]
    sent = str([(b64decode(each["body"]), each) for each in messages])
    assert told.actor in sent and told.word not in sent


def test_after_an_erasure_neither_the_word_nor_the_id_is_left(story, raw):
    told = story(2)
    assert told.word in raw() and told.actor in raw()
    told.bot.erase_user(f"web:{told.actor}")
    assert (told.word in raw(), told.actor in raw()) == (False, False)


def test_plain_data_and_two_keys_end_under_the_newest(story, store, raw, use_keys, new_key):
    told, first, second = story(3), new_key(), new_key()
    bot, user = told.bot, f"web:{told.actor}"
    if is_listed := hasattr(store, "using") or hasattr(store, "cache_alias"):
        store.set("value", told.word, 600), store.list_append("l", told.word)
    for turn_id in bot.setup.turns.load(
        bot.scope.conversation(f"page:{told.actor}:notice")
    ).head.early_edits.split():
        store.delete(f"chat_state:edit:{turn_id}")  # A custom store cannot list it.
    for keys in ([first], [second, first]):
        use_keys(*keys)
        call_command("encrypt_chat_state", verbosity=0)
        assert told.word not in raw()
        told.say("failure"), advance(bot, 10)
        before = bot.export_user(user)
    use_keys(second)
    assert bot.export_user(user) == before
    assert not is_listed or [store.get("value"), *store.list_range("l")] == [told.word] * 2
    told.is_mended = True
    assert bot.retry_failed(fresh=True) == 4
    advance(bot, 2000)
    assert bot.failed() == [] and not list(bot.setup.turns.busy(bot.scope))


def test_a_timer_that_is_set_during_an_erasure_goes_too(make_channel, raw, monkeypatch):
    bot, word, erasing = make_channel(), uuid4().hex, UserData._erasing
    has_begun, may_set, has_set = (threading.Event() for _ in range(3))

    @bot.on_message
    def answer(thread, message):
        has_begun.set(), may_set.wait(30)
        thread.schedule("ring", word, after=60)
        has_set.set()

    def erase_late(*arguments):
        may_set.set(), has_set.wait(30)
        return erasing(*arguments)

    monkeypatch.setattr(UserData, "_erasing", erase_late)
    running = helper_pool.submit(lambda: bot.dispatch(mention()))
    assert has_begun.wait(30)
    assert bot.erase_user("web:U1")["turns"] == 2
    assert isinstance(running.exception(), LeaseLost | None) and word not in raw()


def test_a_group_keeps_what_is_not_the_users(make_channel):
    bot = make_channel(transcripts=TranscriptsConfig())
    bot.on_message(lambda thread, message: thread.set_state(message.conversation))
    bot.dispatch(mention(conversation="group"))
    bot.dispatch(mention(conversation="direct", is_private=True))
    assert [each["state"] for each in bot.export_user("web:U1")["conversations"]] == ["direct"]
    bot.erase_user("web:U1")
    assert (list(bot.conversations()), bot.thread("group").state()) == (["group"], "group")


def test_an_export_hides_real_tokens_and_nothing_else(make_channel):
    bot = make_channel(transcripts=TranscriptsConfig())
    text = "docs_getting_started_with_refunds.pdf cs_live_a1b2c3d4e5f6g7h8 cs_live_" + "x" * 40
    bot.on_message(lambda thread, m: thread.transcript.append(f"docs_{thread.callback('a', 1)}x"))
    bot.dispatch(mention(text))
    assert [e["text"] for e in bot.export_user("web:U1")["transcripts"]] == [text, "docs_[token]x"]
