"""Approvals that different attempts made for one call share one decision."""

import pytest

from chat_state import Retry
from chat_state.testing import advance
from tests.support.events import click, mention

pytestmark = pytest.mark.quick_for(["postgres"], ["redis"], ["memory"])


@pytest.fixture
def tokens():
    return {}


@pytest.fixture
def ask(make_bot, ran, tokens):
    """Each attempt asks for the approvals in the next of ``attempts``. All but the last fail."""

    def ask(*attempts, timeout=1000, **options):
        bot = make_bot(**{"retry": Retry(delay=10, max_delay=10)} | options)
        bot.on_action("pay")(lambda thread, action: ran.append((action.data, action.timed_out)))

        @bot.on_message
        def answer(thread, message):
            for data in attempts[thread.attempt - 1]:
                tokens[data] = thread.approval("pay", data, choices=["yes"], timeout=timeout)["yes"]
            if thread.attempt < len(attempts):
                raise OSError

        bot.dispatch(mention())
        return bot

    return ask


def accepted(bot, tokens, order):
    return "".join(data for data in order if bot.dispatch(click(tokens[data])) == "queued")


@pytest.mark.parametrize("order", ["abc", "bca", "cab"])
def test_the_first_click_on_any_of_them_is_the_one_run(ask, ran, tokens, order):
    bot = ask("a", "b", "c")
    advance(bot, 100)
    outcomes = [bot.dispatch(click(tokens[data])) for data in order]
    advance(bot, 5000)
    assert (outcomes, ran) == (["queued", *["already_decided"] * 2], [(order[0], False)])


def test_with_no_click_the_last_one_times_out_once(ask, ran, tokens):
    bot = ask("a", "b")
    advance(bot, 5000)
    assert (ran, accepted(bot, tokens, "ab")) == ([("b", True)], "")


@pytest.mark.parametrize("mode", ["serial", "parallel"])
def test_a_click_between_the_attempts_decides_the_later_one_too(ask, ran, tokens, mode):
    bot = ask("a", "b", concurrency=mode)
    assert accepted(bot, tokens, "a") == "a"
    advance(bot, 100)
    assert bot.dispatch(click(tokens["b"])) == "already_decided"
    advance(bot, 5000)
    assert ran == [("a", False)]


def test_so_does_a_timeout_while_the_turn_is_failed(ask, ran, tokens):
    bot = ask("a", "b", retry=Retry(attempts=1))
    advance(bot, 5000), bot.retry_failed(), advance(bot, 5000)
    assert (ran, accepted(bot, tokens, "ab")) == ([("a", True)], "")


@pytest.mark.parametrize(
    ("attempts", "clicks", "expected"),
    [
        (["ab", "cd"], "adcb", "ad"),
        (["ab", "ac"], "bca", "ba"),
        (["a", "ba"], "ab", "ab"),
        (["ab", "ca"], "cab", "ca"),
        (["a", "b", "ab"], "ab", "ab"),
        (["a", "ba", "ba"], "ba", "ba"),
    ],
)
def test_two_calls_stay_two_decisions_in_any_order(ask, tokens, attempts, clicks, expected):
    bot = ask(*attempts)
    advance(bot, 100)
    assert accepted(bot, tokens, clicks) == expected


def test_one_that_was_wrongly_taken_as_decided_is_open_again_with_its_timeout(ask, ran, tokens):
    bot = ask("a", "ba")
    bot.dispatch(click(tokens["a"]))
    advance(bot, 5000)
    assert ran == [("a", False), ("b", True)]


def test_an_approval_that_the_rerun_does_not_make_never_times_out(ask, ran):
    assert (advance(ask("a", ""), 5000), ran) == (1, [])


def test_nor_can_it_be_approved_after_its_limit(ask, store, tokens):
    bot = ask("a", "", timeout=1000)
    advance(bot, 100)
    [action] = store.storage.actions.of_user(bot.scope.user_ref("web:U1"))
    assert action.expires_at < store.now() + 1000


@pytest.mark.parametrize("revoked", "ab")
def test_revoking_one_ends_them_all_and_leaves_no_timer(ask, ran, tokens, revoked):
    bot = ask("a", "b", "b", retry=Retry(attempts=2, delay=0))
    assert bot.thread("c").revoke(tokens[revoked])
    assert [turn["status"] for turn in bot.export_user("web:U1")["turns"]] == ["failed"]
    assert (accepted(bot, tokens, "ab"), advance(bot, 5000), ran) == ("", 0, [])
