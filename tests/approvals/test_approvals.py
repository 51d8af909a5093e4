import pytest

from chat_state import Retry, TranscriptsConfig
from chat_state.exceptions import InvalidValue
from chat_state.testing import advance
from tests.support.events import click, mention, texts


@pytest.fixture
def bot(make_bot, ran):
    bot = make_bot()

    @bot.on_action("pay")
    def pay(thread, action):
        ran.append((thread.conversation, action.data, action.choice, action.timed_out))

    return bot


@pytest.fixture
def ask(bot):
    def ask(failures=0, **options):
        tokens = {}

        @bot.on_message
        def answer(thread, message):
            tokens.update(thread.approval("pay", 5, choices=["yes", "no"], **options))
            if thread.attempt <= failures:
                raise OSError

        bot.dispatch(mention())
        return tokens

    return ask


@pytest.mark.parametrize("failures", [0, 2])
def test_an_undecided_approval_times_out_once(bot, ask, ran, failures):
    tokens = ask(failures, timeout=1000)
    assert (advance(bot, 900), advance(bot, 100), advance(bot, 5000)) == (failures, 1, 0)
    assert bot.dispatch(click(tokens["yes"])) == "already_decided"
    assert ran == [("c", 5, None, True)]


def test_a_click_in_time_leaves_no_timeout(bot, ask, ran):
    bot.dispatch(click(ask(timeout=1000)["no"]))
    assert (advance(bot, 5000), ran) == (0, [("c", 5, "no", False)])


def test_revoke_ends_every_choice_and_the_timeout(bot, ask, ran):
    tokens, thread = ask(timeout=1000), bot.thread("c")
    assert not bot.thread("another").revoke(tokens["yes"])
    assert (thread.revoke(tokens["yes"]), thread.revoke(tokens["no"])) == (True, False)
    assert (bot.dispatch(click(tokens["no"])), advance(bot, 5000), ran) == ("expired", 0, [])


@pytest.mark.asyncio
async def test_revoke_ends_a_callback_and_not_a_decision(bot):
    thread = bot.thread("c")
    token = await thread.acallback("pay", 1, allowed="anyone")
    decided = await thread.aapproval("pay", 1, choices=["yes"], allowed="anyone", timeout=100)
    await bot.adispatch(click(decided["yes"]))
    revoked = [await thread.arevoke(each) for each in (token, decided["yes"], "nonsense")]
    assert (revoked, await bot.adispatch(click(token))) == ([True, False, False], "expired")


def test_anywhere_lets_the_allowed_click_from_another_conversation(bot, ask, ran):
    tokens = ask(allowed=["boss"], anywhere=True)
    assert bot.dispatch(click(tokens["yes"], conversation="managers")) == "forbidden"
    assert bot.dispatch(click(tokens["yes"], conversation="managers", actor="boss")) == "queued"
    assert bot.dispatch(click(tokens["no"], actor="boss")) == "already_decided"
    assert ran == [("c", 5, "yes", False)]


def test_without_it_they_may_not(bot, ask, ran):
    outcome = bot.dispatch(
        click(ask(allowed=["boss"])["yes"], conversation="managers", actor="boss")
    )
    assert (outcome, ran) == ("forbidden", [])


@pytest.mark.backends("memory")
@pytest.mark.parametrize("allowed", [None, "anyone"])
def test_anywhere_needs_a_list(bot, allowed):
    with pytest.raises(InvalidValue, match="list of actors"):
        bot.thread("c").approval("pay", 1, choices=["yes"], allowed=allowed, anywhere=True)


@pytest.mark.parametrize("mode", ["serial", "parallel"])
def test_a_redelivered_click_from_elsewhere_runs_in_its_own_conversation(make_bot, ran, gate, mode):
    bot = make_bot(retry=Retry(attempts=1), concurrency=mode)
    bot.on_message(lambda thread, message: (gate.wait(), ran.append("message")))

    @bot.on_action("pay")
    def pay(thread, action):
        assert thread.attempt > 1
        ran.append(thread.conversation)

    tokens = bot.thread("c").approval("pay", 1, choices=["yes"], allowed=["boss"], anywhere=True)
    pressed = click(tokens["yes"], conversation="managers", actor="boss")
    bot.dispatch(pressed)
    with gate.holding(bot, mention()):
        assert bot.dispatch(pressed) == "queued"
    assert ran == (["message", "c"] if mode == "serial" else ["c", "message"])
    assert (bot.failed(), list(bot.store.storage.turns.busy(bot.scope))) == ([], [])


class TestWhoseTurn:
    @pytest.fixture
    def bot(self, make_bot, ran):
        bot = make_bot(transcripts=TranscriptsConfig(), retry=Retry(attempts=1))
        bot.tokens, bot.broken = {}, False

        @bot.on_message
        def answer(thread, message):
            bot.tokens |= thread.approval("pay", "secret", choices=["yes"], allowed=["boss"])
            bot.tokens["callback"] = thread.callback("pay", "open", allowed=["boss"])

        @bot.on_action("pay")
        def pay(thread, action):
            ran.append((thread.user_id, action.actor))
            thread.transcript.append(thread.once("pay", lambda: f"paid {action.data}"))
            assert not bot.broken
            thread.schedule("later", action.data, after=100)
            if action.actor:
                bot.tokens["next"] = thread.callback("other", action.data)

        bot.on_action("other")(lambda thread, action: None)
        bot.dispatch(mention())
        return bot

    def test_an_approvals_is_the_askers_with_all_that_it_stores(self, bot, ran):
        bot.dispatch(click(bot.tokens["yes"], actor="boss"))
        entry = bot.transcripts.list("web:U1")[-1]
        assert (ran, entry.text, entry.actor) == ([("web:U1", "boss")], "paid secret", "U1")
        assert "secret" not in str(bot.export_user("web:boss"))
        clicks = [click(bot.tokens["next"], actor=actor) for actor in ("U1", "boss")]
        assert [bot.dispatch(each) for each in clicks] == ["forbidden", "queued"]
        assert bot.erase_user("web:U1") == {"transcripts": 2, "turns": 1, "actions": 3}
        assert advance(bot, 1000) == 0

    def test_a_callbacks_is_the_clickers(self, bot, ran):
        bot.dispatch(click(bot.tokens["callback"], actor="boss"))
        assert (ran, texts(bot.transcripts.list("web:boss"))) == (
            [("web:boss", "boss")],
            ["paid open"],
        )

    def test_the_deciders_erasure_takes_their_name_and_leaves_the_turn(self, bot, ran):
        bot.broken = True
        bot.dispatch(click(bot.tokens["yes"], actor="boss", data={"name": "the boss"}))
        assert bot.export_user("web:U1")["turns"][0]["steps"] == ["paid secret"]
        assert "secret" not in str(bot.export_user("web:boss"))
        assert (bot.erase_user("web:boss")["turns"], bot.export_user("web:boss")["turns"]) == (
            1,
            [],
        )
        assert "boss" not in str(bot.failed()[0].event)
        bot.broken = False
        assert (bot.retry_failed(), ran[-1], bot.failed()) == (1, ("web:U1", None), [])
