"""Interruption repeats no effect. A handler here sends the next message itself, as another process
would, at the point under test."""

from contextlib import suppress

import pytest

from chat_state import Retry, TranscriptsConfig
from chat_state.signals import turn_finished
from chat_state.testing import advance
from tests.reruns.flaky import Rows
from tests.support.backends import DATABASES
from tests.support.events import burst, click, mention, texts


@pytest.fixture
def make(make_bot):
    options = {"transcripts": TranscriptsConfig(), "retry": Retry(attempts=1)}
    return lambda **more: make_bot(concurrency="interrupt", **options | more)


@pytest.mark.parametrize("atomic", [False, True])
def test_after_a_step_of_its_own_the_new_message_waits(make, backend, store, ran, atomic):
    if atomic and backend not in DATABASES:
        atomic = False
    bot, paid = make(), []

    @bot.on_message
    def answer(thread, message):
        if "pay" in burst(message):
            thread.once("pay", lambda: paid.append(atomic and Rows(store).add()), atomic=atomic)
            bot.dispatch(mention("thanks"))
        thread.transcript.append("reply")
        ran.append(burst(message))

    bot.dispatch(mention("pay"))
    assert (len(paid), ran) == (1, [["pay"], ["thanks"]])


def test_a_step_that_is_cut_short_runs_again_under_the_same_key(make, ran):
    bot, keys, finished = make(), [], []

    def note(turn_id, **_):
        finished.append(turn_id)

    @bot.on_message
    def answer(thread, message):
        def pay():
            keys.append(f"{thread.turn_id}:pay")
            if message.text != "c":
                bot.dispatch(mention(chr(ord(message.text) + 1)))

        thread.once("pay", pay)
        ran.append((burst(message), thread.turn_id))

    turn_finished.connect(note)
    bot.dispatch(mention("a"))
    [(messages, turn_id)] = ran
    assert (messages, keys, finished) == (list("abc"), [f"{turn_id}:pay"] * 3, [turn_id])
    entries = bot.transcripts.list("web:U1")
    assert (texts(entries), {entry.turn_id for entry in entries}) == (list("abc"), {turn_id})


def test_an_interrupted_burst_keeps_its_id_and_repeats_no_entry(make):
    bot, ids = make(debounce=10), []

    @bot.on_message
    def answer(thread, message):
        ids.append(thread.turn_id)
        if message.text == "b":
            bot.dispatch(mention("c")), bot.dispatch(mention("d"))

    bot.dispatch(mention("a")), bot.dispatch(mention("b")), advance(bot, 100)
    assert (len(ids), len(set(ids))) == (2, 1)
    assert texts(bot.transcripts.list("web:U1")) == list("abcd")


@pytest.mark.parametrize("operation", ["retry", "discard", "cancel"])
def test_operators_know_the_turn_by_that_id(make, operation):
    bot, ids = make(), []

    @bot.on_message
    def answer(thread, message):
        ids.append(thread.turn_id)
        if message.text == "a":
            bot.dispatch(mention("b"))
        elif operation == "cancel":
            ids.append(bot.cancel("c", turn_id=ids[0]))
        elif thread.attempt == 1:
            raise OSError

    bot.dispatch(mention("a"))
    if operation == "cancel":
        assert ids == [ids[0], ids[0], 1]
    else:
        assert [turn.turn_id for turn in bot.failed()] == ids[:1]
        assert getattr(bot, operation)(ids[0])
    assert bot.export_user("web:U1")["turns"] == []


@pytest.mark.parametrize(
    ("asked", "expected"),
    [([80, 30], [(30, True)]), ([80, 80], [(80, True)]), ([80, None], [(80, True)])],
)
@pytest.mark.parametrize("clicks", [False, True])
def test_what_both_turns_asked_is_decided_once(make, ran, asked, expected, clicks):
    bot, tokens = make(), []
    bot.on_action("pay")(lambda thread, action: ran.append((action.data, action.timed_out)))

    @bot.on_message
    def answer(thread, message):
        if data := asked[len(message.earlier)]:
            tokens.append(thread.approval("pay", data, choices=["yes"], timeout=100)["yes"])
        with suppress(IndexError):
            bot.dispatch(mention(["b"][len(message.earlier)]))

    bot.dispatch(mention("a"))
    for token in tokens * clicks:
        bot.dispatch(click(token))
    advance(bot, 1000)
    assert ran == ([(80, False)] if clicks else expected)
