import asyncio
from dataclasses import dataclass
from datetime import UTC, datetime

import pytest
from pydantic import BaseModel, ConfigDict, Field, SecretStr
from typing_extensions import TypedDict

from chat_state.exceptions import InvalidState, StateConflict
from tests.support.backends import SHARED
from tests.support.events import mention


class Ticket(BaseModel):
    stage: str = "new"
    order: int = Field(default=0, alias="orderId")


class Strict(BaseModel):
    model_config = ConfigDict(strict=True)
    at: datetime
    tags: set[str]


class Login(BaseModel):
    password: SecretStr


class OneWay(BaseModel):
    name: str = Field(default="", serialization_alias="fullName")


@dataclass
class Point:
    x: int
    pair: tuple[int, int] = (0, 0)


class Counts(TypedDict):
    seen: int


def mutated():
    ticket = Ticket()
    ticket.order = "many"
    return ticket


@pytest.mark.backends("memory")
@pytest.mark.parametrize(
    "value",
    [Ticket(orderId=7), Strict(at=datetime.now(UTC), tags={"a"}), Point(1), Ticket(stage="\0")],
)
def test_typed_state_reads_back_equal(make_channel, value):
    thread = make_channel(state=type(value)).thread("c")
    assert thread.state() is None
    thread.set_state(value)
    assert thread.state() == value


@pytest.mark.backends("memory")
@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Login, Login(password="hunter2")),
        (OneWay, OneWay(name="hunter2")),
        (Ticket, mutated()),
        (Ticket, {"stage": ["hunter2"]}),
        (Ticket, {"stgae": "hunter2"}),
        (Ticket, {"order": 7}),
        (Ticket, Point(1)),
        (Point, Point("hunter2")),
        (Counts, {"seen": 1, "unknown": 2}),
        (float, float("nan")),
        (None, {"at": datetime.now(UTC)}),
    ],
)
def test_state_that_would_change_is_refused(make_channel, kind, value):
    thread = make_channel(state=kind).thread("c")
    with pytest.raises(InvalidState) as refusal:
        thread.set_state(value)
    assert "hunter2" not in str(refusal.value)
    assert thread.state() is None


def test_set_state_replaces_and_none_clears(make_channel):
    thread = make_channel(state=Ticket).thread("c")
    thread.set_state(Ticket(orderId=7))
    thread.set_state({"stage": "done"})
    assert thread.state() == Ticket(stage="done")
    assert make_channel("other").thread("c").state() is None
    thread.set_state(None)
    assert thread.state() is None


def test_state_that_no_longer_fits_raises_and_stays(make_channel):
    make_channel().thread("c").set_state({"x": "old"})
    thread = make_channel(state=Point).thread("c")
    with pytest.raises(InvalidState, match="no longer fits Point"):
        thread.state()
    assert make_channel().thread("c").state() == {"x": "old"}
    thread.set_state(Point(1))
    assert thread.state() == Point(1)


@pytest.mark.parametrize(("before", "theirs"), [(None, 1), (0, 1), (0, None)])
def test_a_write_over_someone_elses_is_a_conflict(make_channel, before, theirs):
    channel = make_channel()
    channel.thread("c").set_state(before)

    @channel.on_message
    def answer(thread, message):
        thread.state()
        channel.thread("c").set_state(theirs)
        with pytest.raises(StateConflict, match=r'update_state.*"serial"'):
            thread.set_state("mine")
        assert thread.state() == theirs
        thread.set_state("first")
        thread.set_state("second")

    assert (channel.dispatch(mention()), channel.thread("c").state()) == ("handled", "second")


@pytest.mark.backends(*SHARED)
def test_update_state_is_atomic_across_parallel_processes(make_channel, children):
    channel = make_channel()
    channel.on_message(lambda thread, message: thread.update_state(lambda n: (n or 0) + 1))
    children.race(4, lambda n, _: [channel.dispatch(mention(f"{n}:{i}")) for i in range(10)])
    assert channel.thread("c").state() == 40


@pytest.mark.backends("sqlite")
def test_async_twins_take_async_and_sync_functions(make_channel):
    channel = make_channel()

    async def double(count):
        return count * 2

    @channel.on_message
    async def answer(thread, message):
        await thread.asubscribe()
        await thread.aonce("sync", lambda: thread.set_state(2))
        assert await thread.aonce("async", lambda: thread.aupdate_state(double)) == 4
        assert (await thread.astate(), await thread.ais_subscribed()) == (4, True)

    assert asyncio.run(channel.adispatch(mention())) == "handled"
