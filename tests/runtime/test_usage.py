"""``record_usage``, ``channel.usage`` and budgets, with no framework."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from django.core.exceptions import ImproperlyConfigured

from chat_state import Budget, Retry
from chat_state.exceptions import InvalidValue, OverBudget
from chat_state.runtime.effects.spending import Spending
from chat_state.testing import advance
from tests.support.backends import ALL, SHARED
from tests.support.events import click, mention

MODEL = "openai:gpt-4o"


@pytest.fixture
def make(make_bot):
    """A message's text is a model, and its actor is "tenant/name"."""

    def make(**options):
        bot = make_bot(identify_tenant=lambda event: event.actor.partition("/")[0], **options)

        @bot.on_message
        def answer(thread, message):
            thread.check_budget(message.text)
            thread.record_usage(message.text, input_tokens=90, cached_tokens=40, output_tokens=10)

        bot.ask = lambda actor, model=MODEL: bot.dispatch(mention(model, actor=actor, id=next(ids)))
        return bot

    ids = iter(range(10**6))
    return make


def counts(rows, *names):
    return [(*(getattr(row, name) for name in names), row.requests) for row in rows]


@pytest.mark.backends(*ALL)
def test_it_adds_up_by_each_thing_and_an_erasure_leaves_the_numbers(make, raw):
    bot = make()
    assert counts(bot.usage(), "cost") == [(0, 0)] and bot.usage(by="day") == []
    bot.ask("a/ann"), bot.ask("a/ann"), bot.ask("a/bob", "own"), bot.ask("b/eve")
    [row] = bot.usage(user_id="web:a/ann")
    assert (row.input_tokens, row.cached_tokens, row.output_tokens) == (180, 80, 20)
    assert row.cost == Decimal("0.00055")
    assert counts(bot.usage(by=["model"]), "model", "unpriced") == [(MODEL, 0, 3), ("own", 1, 1)]
    assert bot.usage(user_id="web:a/bob")[0].cost is None
    assert counts(bot.usage(by="tenant"), "tenant") == [("a", 3), ("b", 1)]
    assert counts(bot.usage(user_id="web:a/ann", tenant="b")) == [(0,)]
    assert bot.export_user("web:a/ann")["usage"][0]["cost"] == "0.00055"
    total = bot.usage()
    bot.erase_user("web:a/ann"), bot.erase_conversation("c")
    assert counts(bot.usage(tenant="a", by="user"), "user_id") == [(None, 2), ("web:a/bob", 1)]
    assert bot.usage() == total and "a/ann" not in raw()


def test_days_are_whole_and_each_has_its_own_budget(make, monkeypatch):
    bot = make(budgets=[Budget(per="channel", tokens=100)])
    today, day = datetime.fromtimestamp(bot.store.now(), UTC).date(), timedelta(days=1)
    with monkeypatch.context() as patch:
        patch.setattr(Spending, "_now", lambda self: bot.store.now() - 86400)
        bot.ask("a/ann")
    bot.ask("a/ann"), bot.ask("a/ann")
    assert counts(bot.usage(by="day"), "day") == [(today - day, 1), (today, 1)]
    midnight = datetime.combine(today, datetime.min.time(), UTC)
    for bounds in (
        {"since": today},
        {"until": today - day},
        {"until": midnight},
        {"since": midnight},
    ):
        assert counts(bot.usage(**bounds)) == [(1,)]


@pytest.mark.parametrize(("per", "requests"), [("user", 4), ("tenant", 3), ("channel", 2)])
def test_a_budget_is_each_users_tenants_or_the_channels(make, per, requests):
    bot = make(budgets=[Budget(per=per, cost=0.0005)])
    for actor in ("a/ann", "a/ann", "a/ann", "a/bob", "b/eve"):
        bot.ask(actor)
    assert (bot.usage()[0].requests, len(bot.failed())) == (requests, 5 - requests)


@pytest.mark.backends("memory")
def test_a_cost_budget_refuses_a_model_with_no_price(make):
    bot = make(budgets=[Budget(per="user", cost=5)])
    bot.ask("a/ann", "own")
    assert "'own' has no price" in bot.failed()[0].error and not bot.usage()[0].requests
    thread = bot.thread("c", user_id="u")
    thread.record_usage("own", cost=5)
    with pytest.raises(OverBudget, match="is spent"):
        thread.check_budget()


@pytest.mark.backends(*SHARED)
def test_no_request_is_lost_and_a_budget_holds_across_processes(make_channel, children):
    bot = make_channel(budgets=[Budget(per="channel", tokens=30)])

    def spend(number, barrier):
        thread, made = bot.thread("c", user_id=f"u{number % 2}"), 0
        barrier.wait()
        with pytest.raises(OverBudget):
            while not thread.check_budget():
                thread.record_usage("own", input_tokens=1, cost=0)
                made += 1
        return made

    made = sum(children.race(4, spend))
    assert 30 <= made == sum(row.requests for row in bot.usage(by="user")) <= 33


@pytest.mark.backends("memory", "postgres")
@pytest.mark.parametrize(("is_a_step", "requests"), [(True, 2), (False, 4)])
def test_a_rerun_counts_only_what_it_pays_for_again(make_bot, is_a_step, requests):
    bot = make_bot(retry=Retry())

    @bot.on_message
    def answer(thread, message):
        if is_a_step:
            thread.once("ask", lambda: None)
        thread.record_usage(MODEL, input_tokens=1), thread.record_usage(MODEL, input_tokens=1)
        assert thread.attempt > 1

    bot.dispatch(mention()), advance(bot, 100)
    assert bot.usage()[0].requests == requests


@pytest.mark.backends("memory")
def test_bad_input_is_named(make_channel):
    for options in ({"per": "day", "cost": 1}, {"per": "user"}, {"per": "user", "cost": -1}):
        with pytest.raises(ImproperlyConfigured, match="Budget"):
            Budget(**options)
    with pytest.raises(ImproperlyConfigured, match="identify_tenant"):
        make_channel(budgets=[Budget(per="tenant", cost=1)])
    bot = make_channel()
    for numbers in ({"input_tokens": None}, {"cached_tokens": 1}, {"cost": float("nan")}):
        with pytest.raises(InvalidValue, match=next(iter(numbers))):
            bot.thread("c").record_usage(MODEL, **numbers)
    for query in ({"by": "week"}, {"since": "2030-01-01"}):
        with pytest.raises(InvalidValue, match=next(iter(query))):
            bot.usage(**query)


def test_a_turn_that_begins_after_an_erasure_is_its_users_own_even_if_stopped(make_bot):
    bot = make_bot()

    @bot.on_message
    def answer(thread, message):
        bot.cancel("c"), thread.record_usage("m", input_tokens=1)

    bot.erase_user("web:U1"), bot.dispatch(mention())
    assert [row.user_id for row in bot.usage(by="user")] == ["web:U1"]


def test_an_approvals_turn_is_billed_to_the_tenant_that_asked(make_bot):
    bot, tokens = make_bot(identify_tenant=lambda event: event.actor.partition("/")[0]), {}
    ask = {"choices": ["yes"], "allowed": ["b/boss"]}
    bot.on_message(lambda thread, message: tokens.update(thread.approval("pay", 1, **ask)))
    bot.on_action("pay")(lambda thread, action: thread.record_usage("m", input_tokens=1))
    bot.dispatch(mention(actor="a/ann")), bot.dispatch(click(tokens["yes"], actor="b/boss"))
    assert [(r.user_id, r.tenant) for r in bot.usage(by=["user", "tenant"])] == [("web:a/ann", "a")]
