import pytest

from chat_state.exceptions import InvalidValue
from chat_state.testing import advance
from tests.support.events import click, mention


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
