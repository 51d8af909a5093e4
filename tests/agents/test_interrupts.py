"""Each of a graph's questions is asked once, and its answer goes to the code that asked it."""

import asyncio
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from uuid import uuid4

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langgraph.func import task
from langgraph.graph import END, START, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import RetryPolicy, interrupt

from chat_state import Retry, TranscriptsConfig
from chat_state.contrib import langgraph
from chat_state.testing import advance, capture_replies
from tests.agents.graph_cases import State, chain
from tests.support.events import click, mention

pytestmark = pytest.mark.backends("postgres")
NAMES = ("yes", "no")


class Script:
    """Asks questions, and fails once: at its nth point."""

    def __init__(self, fails_at=0):
        self.points, self.fails_at, self.answers = 0, fails_at, set()

    def point(self):
        self.points += 1
        if self.points == self.fails_at:
            raise ConnectionError

    def ask(self, name):
        self.point()
        self.answers.add((name, interrupt(f"{name}?")))
        self.point()

    def subgraph(self, name):
        return chain(lambda state: self.ask(name))


def calling(*names):
    made = [{"name": "act", "args": {"name": name}, "id": uuid4().hex} for name in names]
    return {"messages": [AIMessage("", tool_calls=made)]}


def done(state):
    return {"messages": AIMessage("Done")}


def tools(act):
    return ToolNode([tool(act, description="Acts")])


def with_tools(act):
    return chain(lambda state: calling(*NAMES), tools(act), done)


def retried(*nodes):
    graph, last = StateGraph(State), START
    for name, node in zip("abc", nodes, strict=False):
        graph.add_node(name, node, retry_policy=RetryPolicy(initial_interval=0, jitter=False))
        graph.add_edge(last, last := name)
    return graph.compile()


EMPTY = {"messages": [], "facts": []}


def own_question_beside_a_subgraphs(script):
    async def own():
        await asyncio.sleep(0.01)
        script.ask("no")

    async def node(state):
        both = script.subgraph("yes").ainvoke(EMPTY), own()
        for outcome in await asyncio.gather(*both, return_exceptions=True):
            if isinstance(outcome, Exception):
                raise outcome

    return chain(node, done)


def calls_inside_a_call(script):
    def act(name: str):
        script.ask(name)

    async def outer(name: str):
        await tools(act).ainvoke(calling(name))

    outer.__name__ = "act"
    return with_tools(outer)


def calls_that_get_new_ids(script):
    def act(name: str):
        script.ask(name)

    async def node(state):
        await tools(act).ainvoke(calling(*NAMES))

    return chain(node, done)


def calls_in_a_sync_subgraph(script):
    def act(name: str):
        time.sleep(0.03 * (name == NAMES[script.points < 3]))  # The order changes after a click.
        script.ask(name)

    return chain(lambda state: with_tools(act).invoke(EMPTY) and None, done)


def retried_subgraphs(script):
    async def node(state):
        for name in NAMES:
            await script.subgraph(name).ainvoke(EMPTY)

    return retried(node, done)


def retried_tasks(script):
    async def node(state):
        for name in NAMES:
            await task(partial(script.ask), name="ask")(name)
            script.point()

    return retried(node, done)


def retried_calls(script):
    async def act(name: str):
        await asyncio.sleep(0.03 * (name == "no"))
        script.ask(name)

    return retried(lambda state: calling(*NAMES), tools(act), done)


def calls_whose_arguments_a_checkpoint_changes(script):
    def act(name: tuple[str]):
        script.ask(*name)

    return chain(lambda state: calling(*zip(NAMES)), tools(act), done)


def converse(make_bot, graph, fails_after_replies=False):
    """Approves each question with a "yes" in it, and denies the others. Gives the replies."""
    bot, where = make_bot(transcripts=TranscriptsConfig(), retry=Retry()), uuid4().hex

    @bot.on_message
    @bot.on_action("agent")
    async def answer(thread, event):
        await thread.areply(langgraph.stream(thread, graph, event))
        if fails_after_replies and thread.attempt == 1:
            raise ConnectionError

    with capture_replies(bot) as replies:
        bot.dispatch(mention(conversation=where)), advance(bot, 100)
        while replies[-1].buttons and len(replies) < 6:
            token = replies[-1].buttons["approve" if "yes" in replies[-1].text else "deny"]
            assert bot.dispatch(click(token, conversation=where)) == "queued"
            advance(bot, 100)
    return [reply.text for reply in replies]


@pytest.mark.parametrize(
    "make",
    [
        own_question_beside_a_subgraphs,
        calls_inside_a_call,
        calls_that_get_new_ids,
        calls_in_a_sync_subgraph,
        calls_whose_arguments_a_checkpoint_changes,
        retried_subgraphs,
        retried_tasks,
        retried_calls,
    ],
)
@pytest.mark.parametrize("fails_at", ["never", "after each reply", 1, 2, 3, 4, 5, 6])
@pytest.mark.quick_for(["after each reply"], [3])
def test_each_answer_goes_to_its_own_question(make_bot, make, fails_at):
    script = Script(fails_at)
    *questions, last = converse(make_bot, make(script), fails_at == "after each reply")
    if make in (retried_subgraphs, retried_tasks) and isinstance(fails_at, int):
        questions = {*questions}  # A retry starts them anew, as in plain LangGraph.
    assert (sorted(questions), last) == (["no?", "yes?"], "Done")
    assert script.answers == {("yes", True), ("no", False)}


class Paying(BaseChatModel):
    _llm_type = "paying"

    def bind_tools(self, *arguments, **options):
        return self

    def _generate(self, messages, *arguments, **options):
        has_paid = isinstance(messages[-1], ToolMessage)
        [message] = [AIMessage("Paid")] if has_paid else calling("yes")["messages"]
        return ChatResult(generations=[ChatGeneration(message=message)])


@pytest.mark.parametrize("mode", ["batched", "per_call"])
@pytest.mark.parametrize("is_async", [False, True])
def test_two_subagents_that_make_an_equal_call_each_ask(make_bot, mode, is_async):
    paid = []

    def pay(name: str):
        paid.append(name)

    asking = HumanInTheLoopMiddleware({"act": True}, interrupt_mode=mode)
    inner = create_agent(Paying(), [tool("act", description="Pays")(pay)], middleware=[asking])

    async def ask_async(name: str):
        await inner.ainvoke({"messages": name})

    def ask_sync(name: str):
        inner.invoke({"messages": name})

    (act := ask_async if is_async else ask_sync).__name__ = "act"
    replies = converse(make_bot, with_tools(act))
    assert [re.search("May I.*|Done", text)[0] for text in replies] == [
        *["May I go ahead with act (name: yes)?"] * 2,
        "Done",
    ]
    assert len(paid) == 2 and "not run" not in replies[-1]


@pytest.mark.parametrize("reruns", [False, True])
@pytest.mark.parametrize("trouble", ["asks itself", "fails beside a question"])
def test_an_approved_call_with_no_result_yet_is_not_said_to_be_left_out(make_bot, trouble, reruns):
    has_asked, errors = asyncio.Event(), [ConnectionError]

    async def act(name: str):
        if name == "yes" and trouble != "asks itself":
            await has_asked.wait()
            if errors:
                raise errors.pop()
        elif name == "yes" or trouble != "asks itself":
            has_asked.set(), interrupt("Sure?")

    def gate(state):
        requests = [{"name": "act", "args": {"name": "yes"}}]
        interrupt({"action_requests": requests, "review_configs": []})

    graph = chain(lambda state: calling(*NAMES), gate, tools(act), done)
    replies = converse(make_bot, graph, reruns)
    assert replies == ["May I go ahead with act (name: yes)?", "Sure?", "Done"]


def test_a_retried_node_gets_new_results_from_a_subgraph_in_its_own_threads_too(make_bot):
    results, numbers = [], iter(range(10))
    inner = chain(lambda state: {"facts": [next(numbers)]})

    def node(state, config):
        with ThreadPoolExecutor() as pool:
            results.extend(pool.submit(inner.invoke, EMPTY, config).result()["facts"])
        results.extend(inner.invoke(EMPTY)["facts"])
        if len(results) == 2:
            raise ConnectionError

    assert converse(make_bot, retried(node, done)) == ["Done"] and results == [0, 1, 2, 3]


@pytest.mark.parametrize("asks", [False, True])
def test_a_retried_call_goes_on_in_its_subagent_and_pays_once(make_bot, asks):
    paid, errors = [], [ConnectionError]

    class Flaky(Paying):
        def _generate(self, messages, *arguments, **options):
            if isinstance(messages[-1], ToolMessage) and errors:
                raise errors.pop()
            return super()._generate(messages, *arguments, **options)

    def pay(name: str):
        paid.append(name)

    asking = [HumanInTheLoopMiddleware({"act": True})] * asks
    inner = create_agent(Flaky(), [tool("act", description="Pays")(pay)], middleware=asking)

    async def act(name: str):
        await inner.ainvoke({"messages": name})

    replies = converse(make_bot, retried(lambda state: calling("a"), tools(act), done))
    assert (paid, replies[asks:]) == (["yes"], ["Done"])


def test_a_sync_subgraph_of_the_first_node_goes_on_after_a_failure(make_bot):
    ran, script = [], Script(fails_at=1)
    inner = chain(lambda state: ran.append("pay"), lambda state: script.point())
    replies = converse(make_bot, chain(lambda state: inner.invoke(EMPTY) and None, done))
    assert (replies, ran) == (["Done"], ["pay"])


def test_a_call_that_a_sync_wrapper_denies_costs_the_next_no_checkpoint(make_bot):
    ran = []
    inner = chain(lambda state: ran.extend(state["facts"]), lambda state: Script().ask("yes"))

    def act(name: str):
        inner.invoke({"facts": [name]})

    def wrap(request, handler):
        if (call := request.tool_call)["args"]["name"] == "no":
            interrupt(call | {"type": "tool_approval", "tool_call_id": call["id"]})
        return handler(request)

    node = ToolNode([tool(act, description="Acts")], wrap_tool_call=wrap)
    converse(make_bot, chain(lambda state: calling("no", "yes"), node, done))
    assert ran == ["yes"]


def test_a_subagent_with_its_own_checkpointer_remembers_the_runs_earlier_calls(make_bot):
    inner = StateGraph(State).add_node(done).add_edge(START, "done").compile(checkpointer=True)
    seen = []

    async def act(name: str):
        seen.append((await inner.ainvoke({"facts": [name]}))["facts"])

    def call(state):
        return calling(f"call {len(seen)}")

    graph = (
        StateGraph(State)
        .add_sequence([call, ("tools", tools(act))])
        .add_node(done)
        .add_edge(START, "call")
    )
    graph.add_conditional_edges("tools", lambda state: "done" if len(seen) == 2 else "call")
    converse(make_bot, graph.compile())
    assert seen == [["call 0"], ["call 0", "call 1"]]


def test_a_call_that_its_node_has_given_up_holds_back_no_question(make_bot):
    async def act(name: str):
        await asyncio.Event().wait()

    async def impatient(state):
        with suppress(TimeoutError):
            await asyncio.wait_for(tools(act).ainvoke(calling("slow")), 0.05)

    graph = chain(impatient, lambda state: Script().ask("yes"), done)
    assert converse(make_bot, graph) == ["yes?", "Done"]


@pytest.mark.parametrize("route", ["inner", END])
def test_a_subgraph_may_have_no_checkpointer_and_a_run_no_node(make_bot, route):
    inner = StateGraph(State).add_node(done).add_edge(START, "done").compile(checkpointer=False)
    graph = StateGraph(State).add_node("inner", inner).add_conditional_edges(START, lambda s: route)
    bot, posted = make_bot(transcripts=TranscriptsConfig()), []

    @bot.on_message
    async def answer(thread, message):
        posted.append((await langgraph.run(thread, graph.compile(), message)).text)

    bot.dispatch(mention())
    assert posted == ["Done" if route == "inner" else ""]
