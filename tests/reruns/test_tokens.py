from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connections

from tests.reruns.flaky import data_behind, fail_first, keep_data, rerun
from tests.support.events import click

TERMS = {"name": "refund", "data": {"amount": 500}, "choices": ["yes", "no"], "allowed": ["U1"]}


def ask_twice(flaky, first, second):
    tokens = []

    def answer(thread, message):
        tokens.append(thread.approval(**TERMS | (first if thread.attempt == 1 else second)))
        fail_first(thread)

    rerun(channel := flaky(answer))
    channel.on_action("refund")(keep_data(channel))
    return channel, *tokens


@pytest.mark.parametrize(("clicked", "amount"), [(0, 500), (1, 50)])
def test_what_is_shown_is_what_is_paid_and_only_once(flaky, clicked, amount):
    channel, *tokens = ask_twice(flaky, {}, {"data": {"amount": 50}})
    assert data_behind(channel, tokens[clicked]["yes"]) == {"amount": amount}
    assert channel.dispatch(click(tokens[1 - clicked]["yes"])) == "already_decided"
    actions = channel.export_user("web:U1")["actions"]
    assert {(a["data"]["amount"], a["choice"], a["timed_out"]) for a in actions} == {
        (amount, "yes", False),
        (550 - amount, None, False),
    }


@pytest.mark.backends("memory")
@pytest.mark.parametrize(
    "other", [{"name": "pay"}, {"choices": ["yes"]}, {"allowed": ["boss"]}, {"allowed": "anyone"}]
)
def test_any_other_terms_get_other_tokens(flaky, other):
    _, first, second = ask_twice(flaky, {}, other)
    assert first["yes"] != second["yes"]


@pytest.mark.backends("memory")
def test_the_same_terms_in_another_order_get_the_same_tokens(flaky):
    terms = {"data": {"a": 1, "b": 2}, "allowed": ["U1", "U2"]}
    turned = {"data": {"b": 2, "a": 1}, "allowed": ["U2", "U1"], "choices": ["no", "yes"]}
    _, first, second = ask_twice(flaky, terms, turned)
    assert first == second


def test_calls_are_matched_in_any_order_and_from_any_thread(flaky):
    tokens = []

    def answer(thread, message):
        def mint(order):
            try:
                return order, thread.callback("refund", order)
            finally:
                connections.close_all()

        with ThreadPoolExecutor(4) as pool:
            orders = [1, 2, 3, 3][:: 1 if thread.attempt == 1 else -1]
            tokens.append(set(pool.map(mint, orders)))
        fail_first(thread)

    rerun(channel := flaky(answer))
    assert tokens[0] == tokens[1]
    assert len(tokens[0]) == len(channel.export_user("web:U1")["actions"]) == 4
