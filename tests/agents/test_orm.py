"""Tools that use the ORM, with no clean-up of their own."""

import asyncio
import threading
from uuid import uuid4

import pytest
from django.contrib.auth.models import Group
from django.db import connections
from django.utils import translation
from pydantic_ai.models.test import TestModel

from chat_state import Retry, TranscriptsConfig
from chat_state.stores import MemoryStore
from chat_state.testing import advance
from chat_state.testing.helpers import wait_until
from tests.support.events import mention, texts
from tests.support.models import calls, lines, says

pytestmark = pytest.mark.backends("postgres")


def test_a_sync_tool_gives_its_connection_back_and_outlives_a_cut(shop, model, backend):
    used = []

    @shop.tool
    def count():
        used.append(connection := connections[backend])
        if len(used) == 2:
            connection.cursor().execute("SELECT pg_terminate_backend(pg_backend_pid())")
        return f"{Group.objects.using(backend).filter(name='none').count()} groups"

    bot = shop.deploy()
    for number in range(4):
        model.script += [calls("count"), says("Counted")]
        asyncio.run(bot.adispatch(mention(str(number)))), advance(bot, 100)
    assert lines(model.requests[-1]).count("result: 0 groups") == 4
    wait_until(lambda: [connection.connection for connection in used] == [None] * 5)


def test_a_tool_that_returns_a_row_makes_one(shop, model, backend):
    rows = Group.objects.using(backend).filter(name__startswith=(mark := uuid4().hex))

    @shop.tool
    def create():
        return rows.create(name=mark + uuid4().hex)

    model.script += [calls("create"), says("Made")]
    shop.failures, bot = 1, shop.deploy()
    bot.dispatch(mention()), advance(bot, 1000), bot.retry_failed()
    assert rows.count() == 1
    if (
        shop.is_openai or shop.is_graph
    ):  # It sends the row's str, where pydantic-ai has no way to send it.
        assert lines(model.requests[-1])[-1] == f"result: {rows.get()}"
    else:
        assert "create must return what the model can be sent" in bot.failed()[0].error


@pytest.mark.parametrize("shop", ["pydantic_ai"], indirect=True)
def test_an_output_function_that_returns_a_row_makes_one(shop, model, backend):
    bot, outputs = shop.make_bot(transcripts=TranscriptsConfig(), retry=Retry()), []

    def create(name: str):
        return Group.objects.using(backend).create(name=name)

    @bot.on_message
    async def answer(thread, message):
        reply = await shop.framework.run(thread, shop.agent(), message, output_type=create)
        outputs.append((reply.output.pk, reply.output.name))
        assert thread.attempt > 1

    model.script += [calls("final_result", name=(name := uuid4().hex))]
    bot.dispatch(mention()), advance(bot, 100)
    assert outputs == [(Group.objects.using(backend).get(name=name).pk, name)] * 2


@pytest.mark.django_db(databases="__all__")
@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.quick_for(["pydantic_ai", False], ["openai_agents", True], ["langgraph", False])
def test_in_a_test_case_tools_share_its_transaction(shop, model, is_async):
    Group.objects.create(name="fixture")

    def copy_group():
        return Group.objects.create(name=f"of {Group.objects.get(name='fixture')}").name

    async def acopy_group():
        return (
            await Group.objects.acreate(name=f"of {await Group.objects.aget(name='fixture')}")
        ).name

    shop.tool(tool := acopy_group if is_async else copy_group)
    model.script += [calls(tool.__name__), says("Made")]
    shop.deploy().dispatch(mention())
    assert (texts(shop.posted), lines(model.requests[-1])[-1]) == (["Made"], "result: of fixture")


def test_tools_have_the_handlers_language_and_connection(shop, model, make_channel, backend):
    bot, seen = make_channel(transcripts=TranscriptsConfig(), delivery="background"), []
    barrier = threading.Barrier(2, timeout=30)

    @shop.tool
    def look():
        barrier.wait()
        seen.append((translation.get_language(), connections[backend]))
        return "seen"

    @bot.on_message
    async def answer(thread, message):
        translation.activate("de")
        await shop.framework.run(thread, shop.agent(), message)
        seen.append(("de", connections[backend]))

    model.script += [[calls("look"), calls("look")], says("Done")]
    bot.dispatch(mention())
    wait_until(lambda: len(seen) == 3)
    assert len(set(seen)) == 1


@pytest.mark.parametrize("shop", ["pydantic_ai"], indirect=True)
@pytest.mark.parametrize("in_test_case", [False, True])
def test_an_override_holds_for_the_turns_that_advance_runs(shop, model, request, in_test_case):
    if in_test_case:
        request.getfixturevalue("db")
    options = {"adapter": MemoryStore(), "transcripts": TranscriptsConfig()}
    bot, agent, replies = shop.make_bot(debounce=5, **options), shop.agent(), []

    @bot.on_message
    async def answer(thread, message):
        replies.append((await shop.framework.run(thread, agent, message)).text)

    with agent.override(model=TestModel(call_tools=[], custom_output_text="mocked")):
        for key in "ab":
            bot.dispatch(mention(conversation=key))
        advance(bot, 10)
    assert (replies, model.requests) == (["mocked"] * 2, [])
