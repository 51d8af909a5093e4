import pytest

from chat_state import Retry, TranscriptsConfig
from chat_state.exceptions import InvalidValue
from chat_state.runtime.upkeep import sweeps
from chat_state.testing import advance
from chat_state.testing.helpers import outlast
from tests.support.events import click, follow_up, mention, texts

ODD = "t1:\0\ud800%_"
NOTHING = dict.fromkeys(["states", "subscriptions", "turns", "timers", "actions", "transcripts"], 0)


@pytest.fixture
def bot(make_bot):
    bot = make_bot(transcripts=TranscriptsConfig(), retry=Retry(attempts=1))
    bot.on_message(lambda thread, message: 1 / len(message.text))
    return bot


def test_everyones_entries_are_in_order_and_of_one_conversation(bot):
    seen = []

    @bot.on_mention
    def answer(thread, message):
        seen.append(thread.transcript.last(3, everyone=True))
        thread.transcript.append("re", data={"to": [message.text, "\0"]})

    for text, actor, key in [("a", "U1", "c"), ("secret", "U2", "dm"), ("b", "U2", "c")]:
        bot.dispatch(mention(text, actor=actor, conversation=key))
    assert [(e.text, e.actor, e.user_id, e.data) for e in seen[-1]] == [
        ("a", "U1", "web:U1", None),
        ("re", "U1", "web:U1", {"to": ["a", "\0"]}),
        ("b", "U2", "web:U2", None),
    ]
    assert seen[-1][0].turn_id == seen[-1][1].turn_id != seen[-1][2].turn_id
    bot.erase_user("web:U1")
    assert texts(bot.thread("c").transcript.last(9, everyone=True)) == ["b", "re"]
    with pytest.raises(InvalidValue, match="never across"):
        bot.thread("c").transcript.last(1, True, everyone=True)


def test_everyones_entries_are_read_in_pages(bot, monkeypatch):
    monkeypatch.setattr("chat_state.stores.chat.transcripts.PAGE", 2)
    for n in range(12):
        bot.thread("c", user_id=f"u{n % 3}").transcript.append(str(n))
    assert texts(bot.thread("c").transcript.last(11, everyone=True)) == [*map(str, range(1, 12))]


def test_a_rerun_sees_nobodys_later_entries_and_replaces_its_data(bot):
    seen = []

    @bot.on_mention
    def answer(thread, message):
        seen.append(texts(thread.transcript.last(9, everyone=True)))
        thread.transcript.append("re", data=thread.attempt)
        assert message.text == "b" or thread.attempt > 1

    bot.dispatch(mention("a")), bot.dispatch(mention("b", actor="U2")), bot.retry_failed()
    assert (seen[2], bot.transcripts.list("web:U1")[1].data) == (["a"], 2)


def test_a_message_with_no_text_leaves_no_entry(bot):
    bot.dispatch(mention(" \n", data={"photo": 1}))
    assert bot.transcripts.list("web:U1") == []


def test_any_one_thing_lists_a_conversation_and_erasure_counts_it(bot, make_bot):
    make_bot(name="Bot").thread("another channel's").set_state(1)
    leave = {
        "states": lambda thread: thread.set_state(1),
        "subscriptions": lambda thread: thread.subscribe(),
        "turns": lambda thread: bot.dispatch(mention("", id="1", conversation=thread.conversation)),
        "timers": lambda thread: thread.schedule("ring", after=100),
        "actions": lambda thread: thread.callback("go", 1, allowed="anyone"),
        "transcripts": lambda thread: thread.transcript.append("text"),
    }
    for kind, write in leave.items():
        write(bot.thread(ODD + kind, user_id="web:U1"))
    bot.thread("T1:kept").set_state(1)
    assert sorted(bot.conversations(ODD)) == sorted(ODD + kind for kind in leave)
    theirs = {key.removeprefix(ODD) for key in bot.conversations("t1", user_id="web:U1")}
    assert theirs == {"turns", "timers", "actions", "transcripts"}
    erased = {key: bot.erase_conversation(key) for key in bot.conversations("t1:")}
    assert erased == {ODD + kind: NOTHING | {kind: 1} for kind in leave}
    assert (list(bot.conversations()), advance(bot, 100), bot.failed()) == (["T1:kept"], 0, [])


def test_erasure_fences_off_a_running_turn_and_runs_none_behind_it(bot, gate):
    token = bot.thread("c").callback("go", 1, allowed="anyone")
    bot.on_mention(lambda thread, message: (gate.wait(), thread.set_state(1)))
    with gate.holding(bot, mention()):
        bot.dispatch(follow_up("b")), bot.dispatch(click(token))
        assert bot.erase_conversation("c") == NOTHING | {"turns": 3, "actions": 1, "transcripts": 1}
    assert (list(bot.conversations()), bot.dispatch(click(token))) == ([], "expired")


@pytest.mark.asyncio
async def test_the_async_twins(bot):
    await bot.thread("c").aset_state(1)
    assert [key async for key in bot.aconversations()] == ["c"]
    assert (await bot.aerase_conversation("c"))["states"] == 1


def test_state_retention_counts_from_the_last_turn_and_from_when_it_was_set(make_channel, store):
    bot = make_channel()
    for key in ("idle", "spoken", "written"):
        bot.thread(key).set_state(1), bot.thread(key).subscribe()
    outlast(store, 1.1)
    bot = make_channel(state_retention=1)
    bot.on_message(lambda thread, message: None)
    assert sweeps.sweep(store, "cleanup_expired")["conversations"] == 0
    outlast(store, 1.1)
    bot.dispatch(follow_up("hi", conversation="spoken")), bot.thread("written").set_state(2)
    for dry_run in (True, False):
        assert sweeps.sweep(store, "cleanup_expired", dry_run=dry_run)["conversations"] == 1
    kept = {
        key: (bot.thread(key).state(), bot.thread(key).is_subscribed())
        for key in bot.conversations()
    }
    assert kept == {"spoken": (1, True), "written": (2, True)}
