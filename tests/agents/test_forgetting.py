"""No approval and no failed turn keeps a run's copy of a message that is deleted."""

import re
from base64 import b64decode
from contextlib import suppress
from itertools import count

import pytest
from langchain.agents import middleware
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.func import task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, ToolRuntime, create_react_agent
from langgraph.types import Command, Send, interrupt
from typing_extensions import TypedDict

from chat_state import Budget, Retry, TranscriptsConfig
from chat_state.contrib import langgraph
from chat_state.exceptions import InvalidValue
from chat_state.testing import advance, capture_replies
from chat_state.testing.helpers import wait_until
from tests.agents.cases import GRAPH, Kit
from tests.agents.graph_cases import chain
from tests.agents.shop import chat_model
from tests.reruns.flaky import Flaky
from tests.support import backends
from tests.support.events import click, mention, texts
from tests.support.models import calls, lines, says, summary

pytestmark = pytest.mark.backends("postgres")
SECRET = "my secret"


def stored_for(bot):
    exported = str(bot.export_user("web:U1"))
    packed = re.findall(r"'(?:changes|packed)': '(.*?)'", exported)
    return f"{exported} {[*map(b64decode, packed)]}"


def first_words(state):
    return state["messages"][0].text


def answering(state):
    return {"messages": AIMessage("Done")}


def of_messages(*nodes):
    graph = StateGraph(MessagesState).add_sequence([(f"n{at}", n) for at, n in enumerate(nodes)])
    return graph.add_edge(START, "n0")


# Each of these makes a graph that copies the first message, and then calls ``pause``.


def in_state(pause, model):
    return chain(lambda state: {"facts": [first_words(state)]}, lambda state: pause(), answering)


def in_a_rewritten_history(pause, model):
    def rewrite(state):
        first = state["messages"][0]
        return {"messages": first.model_copy(update={"content": f"{first.text}!"})}

    return of_messages(rewrite, lambda state: pause(), answering).compile()


def in_a_task(pause, model):
    async def node(state):
        await task(first_words)(state)
        await task(pause)()

    return of_messages(node, answering).compile()


def in_a_send(pause, model):
    graph = of_messages(lambda state: None).add_node("sent", lambda words: pause())
    graph.add_conditional_edges("n0", lambda state: Send("sent", first_words(state)), ["sent"])
    return graph.add_node(answering).add_edge("sent", "answering").compile()


def in_a_subgraph_with_no_messages(pause, model):
    inner = StateGraph(TypedDict("Words", {"words": str}))
    inner = inner.add_node("wait", lambda state: pause()).add_edge(START, "wait").compile()

    async def node(state):
        await inner.ainvoke({"words": first_words(state)})

    return of_messages(node, answering).compile()


def in_the_calls_of_a_react_agent(pause, model):
    model.script += [calls("act"), says("Done")]
    return create_react_agent(chat_model(), [tool("act", description="Acts")(pause)])


def in_an_added_message(pause, model):
    def add(state):
        return {"messages": [("user", f"Mind: {first_words(state)}")]}

    return of_messages(add, lambda state: pause(), answering).compile()


def in_a_tools_command(pause, model, part=slice(1)):
    def hand_off(runtime: ToolRuntime):
        result = ToolMessage("Ok", tool_call_id=runtime.tool_call_id)
        return Command(update={"messages": [*runtime.state["messages"][part], result]})

    def call(state):
        made = [{"id": name, "name": name, "args": {}} for name in ("hand_off", "act")]
        return {"messages": AIMessage("", tool_calls=made)}

    tools = [tool(hand_off, description="Hands off"), tool("act", description="Acts")(pause)]
    return of_messages(call, ToolNode(tools), answering).compile()


def nowhere_in_a_hand_off(pause, model):
    return in_a_tools_command(pause, model, slice(None))


def nowhere(pause, model):
    def call(state):
        return {"messages": AIMessage("", tool_calls=[{"id": "1", "name": "act", "args": {}}])}

    act = tool("act", description="Acts")(pause)
    return of_messages(call, ToolNode([act]), lambda s: {"messages": [("ai", "Done")]}).compile()


COPIES = [
    in_state,
    in_a_rewritten_history,
    in_a_task,
    in_a_send,
    in_a_subgraph_with_no_messages,
    in_the_calls_of_a_react_agent,
    in_an_added_message,
    in_a_tools_command,
]
every_graph = pytest.mark.parametrize("make", [*COPIES, nowhere, nowhere_in_a_hand_off])
pytestmark = [pytestmark, pytest.mark.filterwarnings("ignore:create_react_agent has been moved")]


@pytest.fixture
def start(make_bot, model):
    """Has another user tell the secret, and then runs a graph."""

    def start(make, *pauses, **options):
        bot = make_bot(transcripts=TranscriptsConfig(), retry=Retry(), **options)
        graph, bot.posted = make(lambda: [each(bot) for each in pauses] and None, model), []

        @bot.on_message
        @bot.on_action("agent")
        async def answer(thread, event):
            if event.actor == "U1":
                bot.posted.append(await langgraph.run(thread, graph, event))

        bot.dispatch(mention(SECRET, actor="U2")), bot.dispatch(mention("Go"))
        return bot

    return start


def ask(bot):
    interrupt("Sure?")


def delete(bot):
    bot.delete_message("c", SECRET)


def raising(*errors):
    left = [*errors]

    def pause(bot):
        if left:
            raise left.pop(0)

    return pause


@every_graph
def test_an_approval_is_withdrawn_if_its_run_has_a_copy(start, make):
    delete(bot := start(make, ask))
    assert SECRET not in stored_for(bot)
    outcome = bot.dispatch(click(bot.posted[0].buttons["approve"]))
    assert outcome == ("expired" if make in COPIES else "queued")
    assert SECRET not in stored_for(bot)


@every_graph
@pytest.mark.parametrize("when", ["after it fails", "as it runs", "after a click"])
def test_a_failed_turn_loses_its_copy_and_then_cannot_go_on(start, model, make, when):
    first = {"as it runs": [delete], "after a click": [ask]}.get(when, [])
    bot = start(make, *first, raising(InvalidValue("Not now")))
    if bot.posted:
        bot.dispatch(click(bot.posted[0].buttons["approve"]))
    assert len(bot.failed()) == 1
    if when != "as it runs":
        bot.erase_user("web:U2")
    assert SECRET not in stored_for(bot)
    model.requests.clear(), bot.retry_failed()
    if make not in COPIES:
        assert bot.posted[-1].text == "Done" and not bot.failed()
    else:
        assert "edited or deleted" in bot.failed()[0].error and not model.requests


@pytest.mark.backends(*backends.ALL)
def test_a_report_of_the_failure_loses_the_copy_too(start, use_keys, new_key):
    use_keys(new_key())
    bot = start(in_state, ask, raising(InvalidValue("Not now")))
    bot.on_failure(lambda thread, failure: raising(InvalidValue("Nor now"))(bot))
    bot.dispatch(click(bot.posted[0].buttons["approve"]))
    assert len(bot.failed()) == 2 and SECRET in stored_for(bot)
    delete(bot)
    assert len(bot.failed()) == 2 and SECRET not in stored_for(bot)


@pytest.mark.backends("postgres", "redis")
def test_a_deletion_just_before_the_failure_is_committed_reaches_it(start, monkeypatch):
    def delete_before_the_next_commit(bot):
        def commit(*arguments):
            monkeypatch.undo(), delete(bot)
            return bot.setup.turns.commit(*arguments)

        monkeypatch.setattr(bot.setup.turns, "commit", commit)

    bot = start(in_state, delete_before_the_next_commit, raising(InvalidValue("Not now")))
    assert bot.failed() and SECRET not in stored_for(bot)


@pytest.mark.backends("postgres", "redis")
@pytest.mark.parametrize(
    ("forget", "title"),
    [
        (delete, ""),
        (lambda bot: bot.edit_message("c", SECRET, "nothing"), ""),
        (lambda bot: bot.transcripts.delete("web:U2"), SECRET),
        (lambda bot: bot.erase_user("web:U2"), SECRET),
    ],
    ids=["delete_message", "edit_message", "transcripts.delete", "erase_user"],
)
def test_what_is_cut_short_at_any_write_can_be_repeated(start, forget, title, monkeypatch):
    for number in count():
        bot = start(in_state, lambda bot: None, name=f"bot{number}")
        bot.thread("c").set_title(title)
        backend, writes = bot.store.storage.backend, count()

        def write(*arguments, number=number, backend=backend, writes=writes):
            if next(writes) == number:
                raise Flaky
            return type(backend).write(backend, *arguments)

        with monkeypatch.context() as patch, suppress(Flaky):
            patch.setattr(backend, "write", write)
            forget(bot)
            break
        forget(bot)
        assert SECRET not in f"{stored_for(bot)} {bot.chats()}"
    assert number > 1


def test_an_edit_that_changes_no_word_withdraws_nothing(start):
    bot = start(in_state, ask)
    assert bot.edit_message("c", SECRET, SECRET)
    bot.dispatch(click(bot.posted[0].buttons["approve"]))
    assert texts(bot.posted) == ["Sure?", "Done"]


@every_graph
def test_a_turn_that_is_retried_by_itself_goes_on(start, make):
    delete(bot := start(make, raising(OSError())))
    advance(bot, 1000)
    assert texts(bot.posted) == ["Done"] and SECRET not in stored_for(bot)


def test_a_failed_turn_keeps_its_steps_if_only_a_later_message_is_deleted(start):
    bot = start(in_state, raising(InvalidValue("Not now"), InvalidValue("Nor now")), ask)
    bot.dispatch(mention("later", actor="U2")), bot.delete_message("c", "later")
    bot.retry_failed(), bot.retry_failed()
    bot.dispatch(click(bot.posted[0].buttons["approve"]))
    assert texts(bot.posted) == ["Sure?", "Done"]


@pytest.mark.parametrize("mode", ["serial", "parallel"])
@pytest.mark.parametrize("during", ["the deletion", "an outdated turn's end"])
def test_a_turn_that_starts_meanwhile_takes_over_no_deleted_words(make_bot, during, mode):
    bot, posted = make_bot(transcripts=TranscriptsConfig(), concurrency=mode), []
    transcripts, update = bot.setup.storage.transcripts, bot.setup.storage.transcripts.update

    def update_after_a_turn(*arguments, **fields):
        del transcripts.update
        bot.dispatch(mention("meanwhile"))
        return update(*arguments, **fields)

    def note(state):
        if (text := state["messages"][-1].text) == "outdated":
            delete(bot)
            transcripts.update = update_after_a_turn
        return {"facts": [text]}

    @bot.on_message
    async def answer(thread, message):
        await langgraph.run(
            thread, chain(note, lambda state: posted.append(state["facts"])), message
        )

    bot.dispatch(mention(SECRET))
    if during == "the deletion":
        transcripts.update = update_after_a_turn
        delete(bot)
    else:
        bot.dispatch(mention("outdated"))
    vars(transcripts).pop("update", None), bot.dispatch(mention("last"))
    assert posted[-1][-1] == "last" and SECRET not in f"{posted[-1]} {stored_for(bot)}"


@pytest.mark.parametrize("mode", ["serial", "parallel"])
def test_a_rerun_brings_no_deleted_answer_back(make_bot, mode):
    bot = make_bot(transcripts=TranscriptsConfig(), retry=Retry(), concurrency=mode)
    graph = chain(lambda state: {"messages": AIMessage(f"You said {first_words(state)}")})

    @bot.on_message
    async def answer(thread, message):
        await thread.areply(langgraph.stream(thread, graph, message))
        assert thread.attempt > 1

    with capture_replies(bot):
        bot.dispatch(mention(SECRET)), bot.transcripts.delete("web:U1"), advance(bot, 1000)
    assert not bot.failed() and SECRET not in stored_for(bot)


def test_an_outdated_turn_withdraws_no_approval_that_was_made_since_the_deletion(make_bot):
    bot = make_bot(transcripts=TranscriptsConfig(), retry=Retry(), concurrency="parallel")
    fail, posted = raising(OSError()), {}

    def pause(state):
        fail(bot) if state["messages"][-1].text.endswith("Go") else ask(bot)

    @bot.on_message
    @bot.on_action("agent")
    async def answer(thread, event):
        if event.actor != "U2":
            graph = chain(lambda state: {"facts": ["a fact"]}, pause, answering)
            posted[event.actor] = await langgraph.run(thread, graph, event)

    bot.dispatch(mention(SECRET, actor="U2")), bot.dispatch(mention("Go")), delete(bot)
    bot.dispatch(mention("Ask", actor="U3")), advance(bot, 100)
    bot.dispatch(click(posted["U3"].buttons["approve"], actor="U3"))
    assert texts(posted.values()) == ["Done", "Done"]


def test_a_failed_turn_loses_the_copy_of_the_turn_that_it_interrupted(start):
    def follow_up(bot):
        if not bot.posted:
            bot.posted.append(None), delete(bot), bot.dispatch(mention("And"))
        raise InvalidValue("Not now")

    bot = start(in_state, follow_up, concurrency="interrupt")
    wait_until(bot.failed)
    assert [each.event.text for each in bot.failed()] == ["And"] and SECRET not in stored_for(bot)


@pytest.mark.parametrize("limit", ["ModelCallLimitMiddleware", "ToolCallLimitMiddleware"])
def test_a_count_in_the_state_is_no_copy(start, limit):
    def counting(pause, model):
        kit = Kit(GRAPH, [], None)
        model.script += [calls("pay", amount=1), says("Done")]
        return kit.agent(kit.pay(), middleware=[getattr(middleware, limit)(run_limit=5)])

    delete(bot := start(counting))
    bot.dispatch(click(bot.posted[0].buttons["approve"]))
    assert bot.posted[-1].text == "Done"


@pytest.mark.parametrize("is_decided", [False, True])
def test_a_providers_summary_goes_from_an_approval_and_its_failed_turn(shop, model, is_decided):
    bot = shop.deploy()
    model.script += [says("Noted"), [summary(), calls("refund", order=1, note="")]]
    bot.dispatch(mention("4242")), bot.dispatch(mention("Refund"))
    approve = click(shop.posted[-1].buttons["approve"])
    if is_decided:
        model.script.append(401), bot.dispatch(approve)
    assert "compaction" in stored_for(bot) and len(bot.failed()) == is_decided
    bot.delete_message("c", "4242")
    assert "compaction" not in stored_for(bot)
    assert is_decided or bot.dispatch(approve) == "expired"


def test_the_model_is_not_told_to_wait_for_a_call_whose_turn_cannot_go_on(shop, model):
    bot = shop.deploy(budgets=[Budget(per="user", tokens=10**6)])
    model.script += [says("Noted"), [summary(), calls("look_up", order=1)]]
    model.script += [calls("refund", order=1, note=""), says("Hello")]
    bot.dispatch(mention("4242")), bot.dispatch(mention("Refund"))
    shop.thread.record_usage("openai:gpt-4o", input_tokens=10**6)
    bot.dispatch(click(shop.posted[-1].buttons["approve"])), bot.delete_message("c", "4242")
    bot.dispatch(mention("Hi", actor="U2"))
    assert "outcome is unknown" in str(lines(model.requests[-1])) and shop.ran == ["look_up 1"]
