import asyncio
from contextlib import suppress

import pytest
from pydantic import AliasChoices, BaseModel, Field

from chat_state.exceptions import StateConflict
from tests.reruns.flaky import Flaky, fail_first, rerun
from tests.support.events import mention


def test_a_request_is_not_taken_as_its_own_confirmation(flaky):
    deleted = []

    def answer(thread, message):
        if thread.state() == "confirm":
            deleted.append(message.text)
        else:
            thread.set_state("confirm")
            fail_first(thread)

    rerun(channel := flaky(answer))
    assert deleted == []
    channel.dispatch(mention("yes"))
    assert deleted == ["yes"]


def test_an_update_counts_once_and_what_follows_reads_the_present(flaky):
    seen = []

    def answer(thread, message):
        seen.append((thread.state(), thread.update_state(lambda n: (n or 0) + 1), thread.state()))
        fail_first(thread)

    channel = flaky(answer)
    channel.thread("c").update_state(lambda n: n + 10)
    rerun(channel)
    assert (seen, channel.thread("c").state()) == ([(None, 1, 1), (None, 1, 11)], 11)


def test_one_more_read_in_a_rerun_shifts_nothing(flaky):
    seen = []

    def answer(thread, message):
        for value in "ab":
            seen.append({thread.state() for _ in range(thread.attempt)})
            thread.set_state(value)
        fail_first(thread)

    rerun(flaky(answer))
    assert seen == [{None}, {"a"}] * 2


def test_another_value_is_a_new_write_and_the_updates_after_it_are_made_again(flaky):
    def answer(thread, message):
        thread.set_state([*(thread.state() or []), f"draft {thread.attempt}"])
        thread.update_state(lambda state: [*state, "counted"])
        fail_first(thread, 2)

    channel = flaky(answer)
    with pytest.raises(Flaky):
        rerun(channel)
    rerun(channel)
    assert channel.thread("c").state() == ["draft 3", "counted"]


@pytest.mark.parametrize("rival_wrote", ["after the attempt", "between its writes"])
def test_another_value_conflicts_with_someone_elses_write(make_channel, rival_wrote):
    channel = make_channel()
    rival = channel.thread("c")

    @channel.on_message
    def answer(thread, message):
        thread.state()
        if thread.attempt == 1:
            thread.set_state(["draft 1"])
            if rival_wrote == "between its writes":
                rival.set_state(["theirs"])
                thread.update_state(list)
            raise Flaky
        with pytest.raises(StateConflict):
            thread.set_state(["draft 2"])
        thread.set_state([*thread.state(), "draft 2"])

    with suppress(Flaky):
        channel.dispatch(mention("q1"))
    rival.set_state(["theirs"])
    rerun(channel)
    assert rival.state() == ["theirs", "draft 2"]


def test_a_conflict_that_the_handler_got_over_is_replayed(flaky, make_channel):
    rival, conflicts = make_channel().thread("c"), []

    def answer(thread, message):
        thread.state()
        if thread.attempt == 1:
            rival.set_state(10)
        try:
            thread.set_state(1)
        except StateConflict:
            conflicts.append(thread.attempt)
            thread.set_state(thread.state() + 1)
        fail_first(thread)

    rerun(flaky(answer))
    assert (conflicts, rival.state()) == ([1, 2], 11)


def test_concurrent_updates_each_count_once_whichever_was_committed(flaky):
    async def answer(thread, message):
        second_done = asyncio.Event()

        async def add_one(n):
            await second_done.wait()
            fail_first(thread)
            return n + 1

        async def second():
            await thread.aupdate_state(lambda n: (n or 0) + 10)
            second_done.set()

        await asyncio.gather(thread.aupdate_state(add_one), second())

    rerun(channel := flaky(answer))
    assert channel.thread("c").state() == 11


def test_a_subscription_is_replayed_like_state(flaky):
    greeted = []

    def answer(thread, message):
        if not thread.is_subscribed():
            thread.subscribe()
            fail_first(thread)
            greeted.append(message.text)

    rerun(flaky(answer))
    assert greeted == ["q1"]
    channel = flaky(answer, name="other")
    channel.thread("c").unsubscribe()
    rerun(channel)
    assert not channel.thread("c").is_subscribed()


class Line(BaseModel):
    sku: str
    count: int = 1


class Order(BaseModel):
    stage: str = Field(default="new", validation_alias=AliasChoices("step", "stage"))
    first: Line | None = None
    lines: list[Line] = []
    tags: dict[str, int] = {}


def line(sku, count=1, **more):
    return {"sku": sku, "count": count, **more}


@pytest.mark.backends("memory")
def test_an_update_keeps_the_keys_that_a_newer_type_stored(make_channel):
    lines = [line("a", gift=1), line("b", gift=2), line("c", gift=3)]
    stored = {"stage": "new", "paid": True, "first": lines[0], "lines": lines, "tags": {"x": 1}}
    newer, older = make_channel().thread("c"), make_channel(state=Order).thread("c")
    newer.set_state(stored)

    def edit(order):
        order.stage, order.tags, order.first.count, order.lines[1].count = "sent", {}, 2, 2
        order.lines = [order.lines[2], order.lines[1]]
        return order

    older.update_state(edit)
    assert newer.state() == {
        **{"stage": "sent", "paid": True, "first": line("a", 2, gift=1), "tags": {}},
        "lines": [line("c", gift=3), line("b", 2, gift=2)],
    }
    older.set_state(Order())
    assert "paid" not in newer.state()


@pytest.mark.backends("memory")
def test_a_fields_earlier_name_is_not_kept_to_override_it(make_channel):
    make_channel().thread("c").set_state({"step": "old"})
    thread = make_channel(state=Order).thread("c")
    thread.update_state(lambda order: order.model_copy(update={"stage": "sent"}))
    assert thread.state().stage == "sent"


@pytest.mark.backends("memory")
def test_an_export_has_no_copy_of_the_conversations_state(flaky):
    def answer(thread, message):
        thread.update_state(lambda state: "another user's words")
        raise Flaky

    assert "words" not in str(flaky(answer).export_user("web:U1"))
