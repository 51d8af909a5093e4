import pytest

from chat_state import TranscriptsConfig
from chat_state.testing import advance
from chat_state.testing.helpers import wait_until
from tests.support.events import burst, click, mention, texts


@pytest.fixture
def make(make_bot, ran, gate):
    def make(**options):
        bot = make_bot(transcripts=TranscriptsConfig(), **options)

        def work(thread, name, is_slow):
            if is_slow:
                gate.wait()
                ran.append(f"cancelled: {thread.cancelled}")
            thread.transcript.append("reply")
            ran.append(name)

        bot.on_action("go")(lambda thread, action: work(thread, "click", action.data))
        bot.on_message(lambda thread, message: work(thread, burst(message), message.text == "slow"))
        return bot

    return make


def button(bot, is_slow=False):
    return click(bot.thread("c").callback("go", is_slow, allowed="anyone"))


def test_a_new_message_stops_its_actors_turn_and_takes_its_messages(make, gate, ran):
    bot = make(concurrency="interrupt")
    with gate.holding(bot, mention("slow")):
        bot.dispatch(mention("b"))
    assert ran == [["slow", "b"], "cancelled: True"]
    assert texts(bot.transcripts.list("web:U1")) == ["slow", "b", "reply"]
    assert (bot.dispatch(mention("slow")), bot.failed()) == ("duplicate", [])


def test_another_actor_a_click_and_a_duplicate_stop_nothing(make, gate, ran):
    bot = make(concurrency="interrupt")
    with gate.holding(bot, mention("slow")):
        for event in (mention("b", actor="U2"), button(bot), mention("slow")):
            bot.dispatch(event)
    assert ran == ["cancelled: False", ["slow"], ["b"], "click"]


def test_nothing_ends_a_clicks_turn(make, gate, ran):
    bot = make(concurrency="interrupt")
    with gate.holding(bot, button(bot, is_slow=True)):
        bot.dispatch(mention("b"))
        assert bot.cancel("c") == 1
    assert ran == ["cancelled: False", "click"]


@pytest.mark.parametrize("mode", ["serial", "parallel"])
def test_cancel_stops_the_turn_and_discards_the_waiting_messages(make, gate, ran, mode):
    bot, waits = make(concurrency=mode), mode == "serial"
    bot.on_timer("ring")(lambda thread, timer: ran.append("rang"))
    bot.thread("c").schedule("ring", after=100)
    with gate.holding(bot, mention("slow")):
        for event in [mention("b"), button(bot), mention("c")] * waits:
            bot.dispatch(event)
        assert bot.cancel("c") == 1 + 2 * waits
    advance(bot, 100)
    assert ran == ["click"] * waits + ["cancelled: True", "rang"]
    assert (bot.dispatch(mention("slow")), bot.failed(), bot.cancel("c")) == ("duplicate", [], 0)


@pytest.mark.asyncio
async def test_cancel_discards_a_burst_that_is_still_open(make, ran):
    bot = make(debounce=100)
    await bot.adispatch(mention("a"))
    assert (await bot.acancel("c"), await bot.aresume(), ran) == (1, 0, [])


def test_on_lock_conflict_may_queue(make_channel, gate, ran):
    bot = make_channel(on_lock_conflict=lambda conversation, message: message.text)
    bot.on_message(lambda thread, m: gate.wait() if m.text == "slow" else ran.append(m.text))
    with gate.holding(bot, mention("slow")):
        assert [bot.dispatch(mention(text)) for text in ("queue", "drop")] == ["queued", "dropped"]
    wait_until(lambda: ran == ["queue"])


def test_a_stop_that_names_its_turn_ends_no_other(make_bot, gate, ran):
    bot, ids = make_bot(), {}

    @bot.on_message
    def answer(thread, message):
        ids[message.text] = thread.turn_id
        if message.text == "slow":
            gate.wait()
        ran.append((message.text, thread.cancelled))

    bot.dispatch(mention("early"))
    with gate.holding(bot, mention("slow")):
        bot.dispatch(mention("waits"))
        assert bot.cancel("c", turn_id=ids["early"]) == 0
        assert bot.cancel("another", turn_id=ids["slow"]) == 0
        assert bot.cancel("c", turn_id=ids["slow"]) == 1
    assert ran == [("early", False), ("waits", False), ("slow", True)]
