"""Each case in the plain framework, in ``run``, and in ``run`` with a failure after each step."""

import asyncio
import threading
from contextlib import AsyncExitStack, asynccontextmanager
from copy import deepcopy
from itertools import count

import agents
import pydantic_ai
import pytest
import uvicorn
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from mcp.server import MCPServer
from pydantic_ai.capabilities import HandleDeferredToolCalls

from chat_state import Outlet, Retry, TranscriptsConfig
from chat_state.contrib.agents.dialect import DENIED
from chat_state.contrib.agents.reply import call_of
from chat_state.exceptions import RetryLater
from chat_state.runtime.effects.steps import Steps
from chat_state.testing import advance
from chat_state.testing.helpers import wait_until
from tests.agents import graph_cases  # noqa: F401
from tests.agents.cases import CASES, Kit
from tests.agents.shop import FRAMEWORKS
from tests.support.events import click, mention
from tests.support.servers import free_port

pytestmark = pytest.mark.backends("memory")
RAN = []


@pytest.fixture(scope="module")
def mcp_url():
    tools = MCPServer("calendar", log_level="ERROR")

    @tools.tool()
    def book(day: int) -> str:
        RAN.append(f"book {day}")
        return "booked"

    config = uvicorn.Config(tools.streamable_http_app(), port=free_port(), log_config=None)
    thread = threading.Thread(target=(server := uvicorn.Server(config)).run, daemon=True)
    thread.start()
    wait_until(lambda: server.started)
    yield f"http://127.0.0.1:{config.port}/mcp"
    server.should_exit = True
    thread.join()


@asynccontextmanager
async def connected(case):
    async with AsyncExitStack() as stack:
        for server in case.servers:
            await stack.enter_async_context(server)
        yield


class Nowhere(Outlet):
    def post(self, part):
        pass


class Story:
    """What was asked, and how each message ended."""

    def __init__(self, case):
        self.case, self.asked, self.endings, self.tokens = case, [], [], 0

    def approves(self, calls):
        self.asked.append(calls)
        return not any(call.arguments.get("amount") in self.case.denied for call in calls)

    async def in_pydantic_ai(self):
        def decide(ctx, requests):
            is_approved = self.approves([call_of(c.tool_name, c.args) for c in requests.approvals])
            decision = is_approved or pydantic_ai.ToolDenied(DENIED)
            return requests.build_results(
                approvals={c.tool_call_id: decision for c in requests.approvals}
            )

        history, options = (
            [],
            {"capabilities": [HandleDeferredToolCalls(decide)], **self.case.options},
        )
        for text in self.case.messages:
            result = await self.case.agent.run(text, message_history=history, **options)
            history = result.all_messages()
            self.endings.append(result.output)
            self.tokens += result.usage.input_tokens + result.usage.output_tokens

    async def in_openai_agents(self):
        items, agent, options = [], self.case.agent, self.case.options
        for text in self.case.messages:
            result = await agents.Runner.run(
                agent, [*items, {"role": "user", "content": text}], **options
            )
            while asked := result.interruptions:
                state, is_approved = (
                    result.to_state(),
                    self.approves([call_of(c.name, c.arguments) for c in asked]),
                )
                for each in asked:
                    state.approve(each) if is_approved else state.reject(
                        each, rejection_message=DENIED
                    )
                result = await agents.Runner.run(agent, state, **options)
            items = result.to_input_list()
            self.endings.append(result.final_output)
            self.tokens += result.context_wrapper.usage.total_tokens

    async def in_langgraph(self):
        graph = self.case.agent.copy({"checkpointer": InMemorySaver()})
        config = {"configurable": {"thread_id": "1"}}
        for text in self.case.messages:
            result = await graph.ainvoke({"messages": [("user", text)]}, config)
            while raised := result.get("__interrupt__"):
                [(id_, value)] = ((each.id, each.value) for each in raised)
                requests = value.get("action_requests") or [value] * ("name" in value)
                asked = [call_of(each["name"], each["args"]) for each in requests]
                is_approved = self.approves(asked or [call_of("interrupt", value)])
                one = {"type": "approve"} if is_approved else {"type": "reject", "message": DENIED}
                answer = {"decisions": [one] * len(asked)} if "action_requests" in value else one
                resume = {id_: answer if asked else is_approved}
                result = await graph.ainvoke(Command(resume=resume), config)
            self.endings.append(result.get("structured_response") or result["messages"][-1].text)
        self.tokens = 100 * len(self.case.script)

    async def plainly(self, framework):
        async with connected(self.case):
            try:
                await getattr(self, f"in_{framework}")()
            except Exception as error:
                self.endings.append(type(error).__name__)
                self.tokens = None

    def in_run(self, framework, make_bot, conversation, streams=False):
        bot, replies, calls = make_bot(transcripts=TranscriptsConfig(), retry=Retry()), [], []

        def ask(asked):
            calls[:] = asked
            return "May I?"

        @bot.on_message
        @bot.on_action("agent")
        async def answer(thread, event):
            async with connected(self.case):
                module, options = FRAMEWORKS[framework], {"ask": ask, **self.case.options}
                if streams:
                    await thread.areply(
                        said := module.stream(thread, self.case.agent, event, **options)
                    )
                    replies.append(said.reply)
                else:
                    replies.append(await module.run(thread, self.case.agent, event, **options))

        self.bot = bot
        bot.add_outlet("", Nowhere)
        events = [mention(text, conversation=conversation) for text in self.case.messages]
        while events:
            bot.dispatch(events.pop(0)), advance(bot, 1000)
            if failed := [turn for turn in bot.failed() if turn.conversation == conversation]:
                self.endings.append(failed[0].error)
                self.tokens = None
                return
            [reply], replies[:] = replies, []
            self.tokens += reply.usage.input_tokens + reply.usage.output_tokens
            if reply.buttons:
                token = reply.buttons["approve" if self.approves([*calls]) else "deny"]
                events.insert(0, click(token, conversation=conversation))
            else:
                self.endings.append(reply.output)


@pytest.mark.parametrize("streams", [False, True], ids=["run", "stream"])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.quick_for(*([name, n % 2 == 0] for n, name in enumerate([*CASES][::4])))
@pytest.mark.system
def test_run_does_what_the_plain_framework_does(
    name, streams, make_bot, model, mcp_url, monkeypatch
):
    framework, make = CASES[name]
    script = make(Kit(framework, RAN, mcp_url)).script

    def outcome(tell):
        RAN.clear(), model.requests.clear()
        model.script[:] = deepcopy(script)
        tell(story := Story(make(Kit(framework, RAN, mcp_url))))
        requests = [
            {k: v for k, v in each.items() if k not in ("prompt_cache_key", "stream")}
            for each in model.requests
        ]
        return story, {
            "requests": requests,
            "ran": sorted(RAN),
            "asked": story.asked,
            "tokens": story.tokens,
        }

    plain, expected = outcome(lambda story: asyncio.run(story.plainly(framework)))
    assert not model.script, plain.endings
    record = Steps.apply
    for failing in count():  # The first round has no failure.
        steps = count(1)

        def record_and_fail(*arguments, steps=steps, failing=failing):
            recorded = record(*arguments)
            if next(steps) == failing:
                raise RetryLater(1)
            return recorded

        monkeypatch.setattr(Steps, "apply", record_and_fail)
        ours, found = outcome(
            lambda story, c=str(failing): story.in_run(framework, make_bot, c, streams)
        )
        if plain.tokens is None:
            assert plain.endings[-1] in ours.endings[-1]
            ours.endings[-1] = plain.endings[-1]
        assert ours.endings == plain.endings, failing
        for what in expected:
            assert found[what] == expected[what], (what, failing)
        [used], answered = ours.bot.usage(), sum(not isinstance(each, int) for each in script)
        assert (used.requests, used.input_tokens) == (answered * (failing + 1), used.requests * 90)
        if next(steps) <= failing:
            break
