import pytest
from django.core.exceptions import ImproperlyConfigured

from chat_state import Retry, TranscriptsConfig
from chat_state.testing import advance
from tests.support.events import burst, click, follow_up, mention, texts

MEMORY = pytest.mark.backends("memory")


@pytest.fixture
def broken():
    return []


@pytest.fixture
def make(make_bot, ran, broken):
    def make(**options):
        bot = make_bot(debounce=100, transcripts=TranscriptsConfig(), **options)
        bot.on_action("go")(lambda thread, action: ran.append("click"))

        @bot.on_message
        def answer(thread, message):
            ran.append(burst(message))
            if broken:
                raise broken.pop()
            thread.subscribe()
            thread.transcript.append("reply")

        return bot

    return make


def send(bot, names, **fields):
    return {bot.dispatch(mention(name, **fields)) for name in names}


def test_messages_are_one_turn_once_their_actor_is_quiet(make, ran):
    bot = make()
    assert (send(bot, "ab"), advance(bot, 60), send(bot, "c")) == ({"queued"}, 0, {"queued"})
    assert (send(bot, "ab"), advance(bot, 90), advance(bot, 10)) == ({"duplicate"}, 0, 1)
    assert (ran, send(bot, "abc")) == ([list("abc")], {"duplicate"})
    assert texts(bot.transcripts.list("web:U1")) == [*"abc", "reply"]
    assert list(bot.store.storage.turns.busy(bot.scope)) == []


def test_someone_who_never_pauses_is_answered_after_five_times_as_long(make, ran):
    bot = make()
    for name in "abcdefgh":
        send(bot, name)
        advance(bot, 90)
    assert ran == [list("abcdef")]
    assert (advance(bot, 10), ran[1]) == (1, list("gh"))


def test_fifty_messages_are_answered_at_once(make, ran):
    bot, names = make(), [str(n) for n in range(52)]
    send(bot, names)
    assert ran == [names[:50]]
    assert (advance(bot, 100), ran[1]) == (1, names[50:])


def test_other_actors_and_clicks_are_never_merged(make, ran):
    bot = make()
    token = bot.thread("c").callback("go", None, allowed="anyone")
    send(bot, "ab"), send(bot, "c", actor="U2"), send(bot, "d")
    bot.dispatch(click(token))
    send(bot, "e")
    advance(bot, 100)
    assert ran == [["a", "b"], ["c"], ["d"], "click", ["e"]]


def test_a_mention_and_its_follow_ups_are_one_turn_for_on_mention(make, ran):
    bot = make()
    bot.on_mention(lambda thread, message: ran.append(("mention", *burst(message))))
    bot.dispatch(mention("a")), bot.dispatch(follow_up("b"))
    assert (advance(bot, 100), ran) == (1, [("mention", "a", "b")])


def test_a_retry_gets_the_same_burst_and_repeats_no_entry(make, ran, broken):
    bot = make(retry=Retry(delay=40))
    broken.append(OSError())
    send(bot, "ab"), advance(bot, 100), send(bot, "c"), advance(bot, 200)
    assert ran == [["a", "b"], ["a", "b"], ["c"]]
    assert texts(bot.transcripts.list("web:U1")) == ["a", "b", "reply", "c", "reply"]


@pytest.mark.parametrize("operation", ["retry", "discard"])
def test_a_failed_burst_is_one_failed_turn(make, ran, broken, operation):
    bot = make(retry=Retry(attempts=1))
    broken.append(OSError())
    send(bot, "ab"), advance(bot, 100)
    [failed] = bot.failed()
    assert (burst(failed.event), send(bot, "a")) == (["a", "b"], {"duplicate"})
    getattr(bot, operation)(failed.turn_id)
    assert ran == [["a", "b"]] * (2 if operation == "retry" else 1)
    assert (bot.failed(), bot.export_user("web:U1")["turns"]) == ([], [])


def test_erasure_takes_a_failed_burst_whole(make, broken):
    bot = make(retry=Retry(attempts=1))
    broken.append(OSError())
    send(bot, "ab"), advance(bot, 100), send(bot, "c")
    assert len(bot.export_user("web:U1")["turns"]) == 3
    bot.erase_user("web:U1")
    assert (bot.export_user("web:U1")["turns"], advance(bot, 1000)) == ([], 0)


@MEMORY
@pytest.mark.parametrize(
    ("options", "cause"),
    [({"delivery": "inline"}, "delivery='background'"), ({"concurrency": "drop"}, "'serial'")],
)
def test_debounce_names_what_it_needs(make, options, cause):
    with pytest.raises(ImproperlyConfigured, match=cause):
        make(**options)


@pytest.mark.backends("memory", "sqlite")
def test_advance_skips_no_retry_of_a_burst(make_bot):
    bot, answered = make_bot(debounce=30), []

    @bot.on_message
    def answer(thread, message):
        assert thread.attempt > 1
        answered.append(thread.conversation)

    for number in range(25):
        for text in "ab":
            bot.dispatch(mention(text, conversation=str(number)))
            advance(bot, number / 3000)  # So that the burst can end while `advance` is at work.
        assert (advance(bot, 600), len(answered)) == (2, number + 1)
