import asyncio
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated

import pytest
from django.db import transaction
from pydantic import BaseModel, SecretStr

from chat_state.exceptions import ChatStateError, InvalidValue
from tests.reruns.flaky import Flaky, fail_first, rerun
from tests.support.backends import DATABASES, alias_of
from tests.support.events import mention

pytestmark = pytest.mark.backends("memory")
NOW = datetime.now(UTC)


class Draft(BaseModel):
    text: str
    price: Decimal = Decimal("1.10")


@pytest.fixture
def calls():
    return []


@pytest.fixture
def handle(make_channel):
    def run(handler):
        channel = make_channel()
        channel.on_message(handler)
        return channel.dispatch(mention("q1"))

    return run


def test_a_name_runs_once_in_an_attempt_and_is_refused_after_that(handle, calls):
    def answer(thread, message):
        thread.once("outer", lambda: thread.once("inner", lambda: calls.append(0)))
        for order in (1, 2):
            thread.once("refund", lambda order=order: calls.append(order))

    for _ in range(2):
        with pytest.raises(InvalidValue, match="step named 'refund' already"):
            handle(answer)
    with pytest.raises(InvalidValue, match="step named 'inner' already"):
        handle(lambda thread, _: [thread.once(name, print) for name in ("outer", "inner")])
    assert calls == [0, 1]


def test_a_name_that_is_running_is_refused(handle, calls):
    async def answer(thread, message):
        async def refund():
            calls.append(1)

        both = (thread.aonce("refund", refund) for _ in range(2))
        first, second = await asyncio.gather(*both, return_exceptions=True)
        assert (first, type(second)) == (None, InvalidValue)

    assert (handle(answer), calls) == ("handled", [1])


def test_a_name_is_free_after_its_function_has_raised(handle):
    def answer(thread, message):
        with pytest.raises(ZeroDivisionError):
            thread.once("ask", lambda: 1 / 0)
        assert thread.once("ask", lambda: 2) == 2

    assert handle(answer) == "handled"


@pytest.mark.parametrize(
    ("returns", "value", "expected"),
    [
        (datetime, NOW, NOW),
        (Draft, {"text": "hi", "more": 1}, Draft(text="hi")),
        (list[Draft] | None, [Draft(text="hi")], [Draft(text="hi")]),
        (Annotated[tuple[int, set[str]], []], (1, {"a"}), (1, {"a"})),
        (None, object(), None),
    ],
)
def test_every_attempt_gets_the_type_that_it_names(flaky, calls, returns, value, expected):
    def answer(thread, message):
        calls.append(thread.once("draft", lambda: calls.append("ran") or value, returns=returns))
        fail_first(thread)

    rerun(flaky(answer))
    assert calls == ["ran", expected, expected]


@pytest.mark.parametrize(
    ("value", "options"),
    [(NOW, {}), (object(), {}), ("soon", {"returns": int}), ("hunter2", {"returns": SecretStr})],
)
def test_a_result_that_cannot_be_kept_raises_until_none_is_wanted(handle, calls, value, options):
    def with_options(**given):
        return lambda thread, _: thread.once("post", lambda: calls.append(1) or value, **given)

    for given in (options, options, {}):
        with pytest.raises(InvalidValue, match=r"'post' ran.*returns=") as refusal:
            handle(with_options(**given))
        assert "hunter2" not in str(refusal.value)
    assert (handle(with_options(returns=None)), calls) == ("handled", [1])


def test_a_rerun_gets_no_made_up_result_when_the_code_has_changed(flaky, handle):
    def answer(thread, message):
        thread.once("unkept", lambda: 1, returns=None)
        thread.once("text", lambda: "soon")
        raise Flaky

    flaky(answer)
    for changed in (
        lambda t, m: t.once("unkept", int),
        lambda t, m: t.once("text", int, returns=int),
    ):
        with pytest.raises(InvalidValue, match="returns="):
            handle(changed)


@pytest.mark.backends("memory", "redis", "eleven")
def test_wrong_use_is_refused_before_the_function_runs(handle, make_channel, calls):
    for options, cause in [({"returns": Flaky}, "pydantic"), ({"atomic": True}, "DatabaseStore")]:
        with pytest.raises(InvalidValue, match=cause):
            handle(lambda t, m, options=options: t.once("pay", lambda: calls.append(1), **options))
    with pytest.raises(ChatStateError, match="belongs to a turn"):
        make_channel().thread("c").once("pay", lambda: calls.append(1))
    assert calls == []


@pytest.mark.backends(*DATABASES, "redis")
@pytest.mark.parametrize("entry", ["dispatch", "adispatch"])
def test_a_plain_step_inside_a_transaction_is_refused(make_channel, backend, calls, entry):
    channel = make_channel()

    @channel.on_message
    def answer(thread, message):
        with transaction.atomic(alias_of(backend) if backend in DATABASES else "default"):
            thread.once("row", lambda: calls.append(1))

    with pytest.raises(InvalidValue, match="atomic=True"):
        asyncio.run(getattr(channel, entry)(mention()))
    assert calls == []
