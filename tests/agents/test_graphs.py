"""What only LangGraph has: its checkpointer, its state, its nodes and its interrupts."""

import asyncio
import re
from base64 import b64decode

import pytest
from langchain.agents import create_agent, middleware
from langchain_core.messages import AIMessage, RemoveMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.func import task
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.prebuilt import ToolNode
from langgraph.types import RetryPolicy, interrupt

from chat_state import Budget, Card, Retry, TranscriptsConfig
from chat_state.contrib import langgraph
from chat_state.contrib.agents.run import Run, RunOptions
from chat_state.contrib.langgraph.checkpointer import Checkpointer
from chat_state.contrib.langgraph.dialect import Messages
from chat_state.contrib.langgraph.shape import GraphInfo
from chat_state.exceptions import InvalidValue, StoreUnavailable
from chat_state.testing import advance, capture_replies
from tests.agents.cases import GRAPH, Kit
from tests.agents.graph_cases import State, chain, speak
from tests.agents.shop import chat_model
from tests.support import backends
from tests.support.events import click, mention, texts
from tests.support.models import calls, lines, says

pytestmark = pytest.mark.backends("postgres")


@pytest.fixture
def deploy(make_bot):
    def deploy(graph, budgets=(), **kept):
        bot = make_bot(transcripts=TranscriptsConfig(**kept), retry=Retry(), budgets=budgets)
        bot.posted = []

        @bot.on_message
        @bot.on_action("agent")
        async def answer(thread, event):
            bot.thread_now = thread
            bot.posted.append(await langgraph.run(thread, graph, event))

        return bot

    return deploy


def noting(state):
    return {"facts": [state["messages"][-1].text]}


def telling(state):
    return {"messages": AIMessage(" ".join(fact[:5] for fact in state["facts"]))}


@pytest.mark.backends("postgres", "redis")
@pytest.mark.quick_for(["postgres"])
def test_the_checkpointer_passes_the_required_conformance_tests_and_reads_back(make_bot):
    bot, reports, saved = make_bot(retry=Retry()), [], []

    @bot.on_message
    async def answer(thread, message):
        names = iter(range(100))

        def make():
            options = RunOptions((), 0, 1, f"agent {next(names)}", None, None)
            return Checkpointer(Run(thread, message, Messages(), options, None), [])

        @checkpointer_test(name="ours")
        async def factory():
            yield (saver := make())
            await saver.save()
            saved.append([each async for each in saver.alist(None)])

        if thread.attempt == 1:
            required = {"put", "put_writes", "get_tuple", "list", "delete_thread"}
            reports.append(await validate(factory, capabilities=required))
            raise OSError
        for expected in saved:
            await (saver := make()).load()
            assert expected and [each async for each in saver.alist(None)] == expected

    bot.dispatch(mention()), advance(bot, 100)
    assert reports[0].passed_all_base() and len(saved) == 5 and not bot.failed()


@pytest.mark.backends(*backends.ALL)
def test_its_records_are_encrypted_and_erased(deploy, raw, use_keys, new_key, store):
    def ask(state):
        return {"facts": [interrupt("Sure?")]} if len(state["facts"]) > 1 else {}

    bot = deploy(chain(noting, ask, telling))
    use_keys(new_key())
    bot.dispatch(mention("a secret")), bot.dispatch(mention("b secret", id="2"))
    assert texts(bot.posted) == ["a sec", "Sure?"] and "a secret" not in raw()
    bot.erase_user("web:U1")
    assert bot.dispatch(click(bot.posted[1].buttons["approve"])) == "expired"
    bot.dispatch(mention("c"))
    assert bot.posted[-1].text == "c"


def test_state_goes_back_with_an_edit_and_a_deletion(deploy):
    bot = deploy(chain(noting, telling))
    for text in "abc":
        bot.dispatch(mention(text))
    bot.dispatch(mention("d", replaces=(bot.transcripts.list("web:U1")[-1].turn_id,)))
    bot.delete_message("c", "b"), bot.dispatch(mention("e"))
    assert texts(bot.posted)[2:] == ["a b c", "a b d", "a e"]


def test_what_is_stored_grows_in_line_with_a_state_that_grows(deploy):
    bot, sizes = deploy(chain(noting, lambda state: {"messages": AIMessage("Ok")})), []
    for number in range(40):
        bot.dispatch(mention(f"{number} " + "x" * 1000, id=number))
        if number in (19, 39):
            sizes.append(len(str(bot.export_user("web:U1"))))
    assert sizes[1] < 2.3 * sizes[0]


def asking(state):
    return {"facts": [str(interrupt("Sure?"))]} if "pay" in state["facts"][-1] else {}


def test_a_message_while_an_interrupt_is_open_keeps_its_part_of_the_state(deploy, model):
    model.script += [says("A"), says("Paid"), says("B")]
    bot = deploy(chain(noting, asking, speak))
    bot.dispatch(mention("pay")), bot.dispatch(mention("hello"))
    bot.dispatch(click(bot.posted[0].buttons["approve"])), bot.dispatch(mention("later"))
    assert texts(bot.posted) == ["Sure?", "A", "Paid", "B"]
    assert "user: hello" in lines(model.requests[1])
    assert "['True', 'hello', 'later', 'pay']" in lines(model.requests[2])[0]


@pytest.mark.backends("postgres", "redis")
@pytest.mark.parametrize("fresh", [False, True])
@pytest.mark.parametrize("text", ["ask", "pay"])
def test_a_retried_turn_adds_to_the_state_that_later_turns_have_left(deploy, text, fresh):
    def checking(state):
        if errors and state["messages"][-1].text != "after":
            raise errors.pop()

    bot, errors = deploy(chain(noting, asking, checking, telling)), []
    bot.dispatch(mention("first")), errors.append(InvalidValue("Not now"))
    bot.dispatch(mention(text))
    if text == "pay":
        bot.dispatch(click(bot.posted[-1].buttons["approve"]))
    bot.dispatch(mention("after"))
    bot.retry(bot.failed()[0].turn_id, fresh=fresh), bot.dispatch(mention("last"))
    assert bot.posted[-1].text == f"first after {text} {'True ' * (text == 'pay')}last"


def test_a_retried_turn_starts_from_the_state_of_one_that_was_retried_before_it(deploy, model):
    model.script += [401, 401, says("A"), says("B")]
    bot = deploy(chain(speak, noting))
    bot.dispatch(mention("a")), bot.dispatch(mention("b")), bot.retry_failed()
    assert "Facts: ['A']" in lines(model.requests[-1])[0]


@pytest.mark.parametrize("during", ["a parallel turn", "a failure", "an approval"])
def test_a_rewritten_history_hides_no_message_that_came_meanwhile(make_bot, model, during):
    mode = "parallel" if during == "a parallel turn" else "serial"
    bot, posted, errors = (
        make_bot(transcripts=TranscriptsConfig(), concurrency=mode),
        [],
        [InvalidValue("No")],
    )

    def wait():
        """Waits."""
        if during == "a failure" and errors:
            raise errors.pop()
        interrupt("Sure?") if during == "an approval" else mode == "serial" or meanwhile()

    def meanwhile():
        bot.dispatch(mention("Order 4711 of b@example.com"))

    agent = create_agent(chat_model(), [wait], middleware=[middleware.PIIMiddleware("email")])

    @bot.on_message
    @bot.on_action("agent")
    async def answer(thread, event):
        posted.append(await langgraph.run(thread, agent, event))

    model.script += [calls("wait"), says("Noted"), says("A"), says("B")]
    bot.dispatch(mention("I am a@example.com"))
    if mode == "serial":
        meanwhile(), bot.retry_failed() or bot.dispatch(click(posted[0].buttons["approve"]))
    bot.dispatch(mention("Which?"))
    told = str(lines(model.requests[-1]))
    assert [told.count(each) for each in ("I am", "null", "4711", "Noted")] == [1] * 4
    assert "approval" not in told and "a@example.com" not in told
    assert texts(posted)[-2:] == ["A", "B"]


def test_a_history_that_is_rebuilt_with_new_ids_is_not_told_twice(deploy, model):
    @middleware.before_agent
    def rebuild(state, runtime):
        if state["messages"][-1].text != "meanwhile":
            return None
        copies = [m.model_copy(update={"id": None, "content": m.text}) for m in state["messages"]]
        return {"messages": [RemoveMessage(REMOVE_ALL_MESSAGES), *copies]}

    kit = Kit(GRAPH, [], None)
    bot = deploy(kit.agent(kit.pay(), middleware=[rebuild]))
    model.script += [says("A"), calls("pay", amount=1), says("M"), says("Paid"), says("C")]
    for text in ("a", "Pay", "meanwhile"):
        bot.dispatch(mention(text))
    bot.dispatch(click(bot.posted[1].buttons["approve"])), bot.dispatch(mention("c"))
    told = lines(model.requests[-1])
    assert (told.count("assistant: A"), told.count("call pay")) == (1, 1)


both_modes = pytest.mark.parametrize("mode", ["serial", "parallel"])


@both_modes
@pytest.mark.parametrize("apologises", [False, True])
def test_a_retried_turn_that_had_answered_changes_no_state_again(make_bot, apologises, mode):
    bot = make_bot(transcripts=TranscriptsConfig(), retry=Retry(), concurrency=mode)
    graph, posted = chain(noting, telling), []

    @bot.on_message
    async def answer(thread, message):
        if apologises and thread.attempt > 1:
            await thread.transcript.aappend("Sorry for the wait")
        posted.append(await langgraph.run(thread, graph, message))
        if message.text == "a" and thread.attempt == 1:
            raise InvalidValue("Not now")

    bot.dispatch(mention("a")), bot.dispatch(mention("b")), bot.retry_failed()
    bot.dispatch(mention("c")), bot.delete_message("c", "b"), bot.dispatch(mention("d"))
    is_answer_after_b = apologises  # The apology has taken the answer's place.
    assert texts(posted) == ["a", "a b", "a", "a b c", "d" if is_answer_after_b else "a d"]


def failing_once(text):
    errors = [InvalidValue("Not now")]

    def check(state):
        if errors and state["messages"][-1].text == text:
            raise errors.pop()

    return check


@both_modes
def test_a_retried_answer_that_replaces_an_apology_has_its_state_kept(make_bot, mode):
    bot = make_bot(transcripts=TranscriptsConfig(), retry=Retry(), concurrency=mode)
    graph = chain(noting, failing_once("a"), telling)

    @bot.on_message
    async def answer(thread, message):
        try:
            await thread.areply(langgraph.stream(thread, graph, message))
        except InvalidValue:
            await thread.areply("Sorry")
            raise

    with capture_replies(bot) as replies:
        bot.dispatch(mention("a")), bot.dispatch(mention("b"))
        bot.retry_failed(), bot.dispatch(mention("c"))
    assert replies[-1].text == "b a c" and "Sorry" not in texts(bot.transcripts.list("web:U1"))


@both_modes
def test_an_answer_whose_commit_gets_no_reply_adds_to_the_state_once(make_bot, monkeypatch, mode):
    bot, errors = make_bot(transcripts=TranscriptsConfig(), concurrency=mode), []
    write = bot.store.storage.backend.write

    def losing_its_reply(guards, changes):
        outcome = write(guards, changes := [*changes])
        if '"state":{"langgraph' in str(changes) and not errors:
            errors.append(StoreUnavailable("Lost"))
            raise errors[-1]
        return outcome

    @bot.on_message
    async def answer(thread, message):
        await thread.ashow(Card("seen", 1, text="Card"))
        await thread.areply(langgraph.stream(thread, chain(noting, telling), message))

    monkeypatch.setattr(bot.store.storage.backend, "write", losing_its_reply)
    with capture_replies(bot):
        bot.dispatch(mention("a")), bot.dispatch(mention("b"))
    entries = bot.transcripts.list("web:U1")
    assert errors and texts(entries) == ["a", "a", "b", "a b"] and len(entries[1].parts) == 2


@pytest.mark.parametrize("checkpointer", [None, True])
def test_a_value_that_a_retried_subgraph_only_passes_on_replaces_no_newer_one(deploy, checkpointer):
    class Plan(MessagesState):
        plan: str

    def choose(state):
        return {"plan": text} if (text := state["messages"][-1].text) in ("free", "pro") else {}

    def tell(state):
        return {"messages": AIMessage(state["plan"])}

    inner = StateGraph(Plan).add_node(tell).add_edge(START, "tell").compile(checkpointer)
    graph = StateGraph(Plan).add_sequence([choose, failing_once("a"), ("inner", inner)])
    bot = deploy(graph.add_edge(START, "choose").compile())
    for text in ("free", "a", "pro"):
        bot.dispatch(mention(text))
    bot.retry_failed(), bot.dispatch(mention("z"))
    assert bot.posted[-1].text == "pro"


@pytest.mark.parametrize("in_subgraph", [False, True])
def test_an_approved_write_of_the_runs_first_value_replaces_a_newer_one(deploy, in_subgraph):
    class Plan(MessagesState):
        plan: str

    def note(state):
        seen.append(state.get("plan"))
        return {} if (text := state["messages"][-1].text) == "ask" else {"plan": text}

    def reset(state):
        return {"plan": interrupt("Sure?") and "free"}

    inner, seen = StateGraph(Plan).add_node(reset).add_edge(START, "reset").compile(), []
    graph = StateGraph(Plan).add_node(note).add_node("reset", inner if in_subgraph else reset)
    graph.add_edge(START, "note")
    graph.add_conditional_edges(
        "note", lambda s: "reset" if s["messages"][-1].text == "ask" else END
    )
    bot = deploy(graph.compile())
    for text in ("free", "ask", "pro"):
        bot.dispatch(mention(text))
    bot.dispatch(click(bot.posted[1].buttons["approve"])), bot.dispatch(mention("z"))
    assert seen[-1] == "free"


def test_a_turn_keeps_the_callbacks_of_a_caller_that_is_no_run(make_channel):
    bot = make_channel(transcripts=TranscriptsConfig())

    @bot.on_message
    async def answer(thread, message):
        await langgraph.run(thread, chain(noting, telling), message)

    caller, collector = RunnableLambda(bot.dispatch), RunCollectorCallbackHandler()
    caller.invoke(mention(), {"callbacks": [collector]})
    assert collector.traced_runs[0].child_runs


def test_a_run_whose_entries_push_its_first_state_past_the_cap_keeps_that_state(deploy):
    def talk(state):
        return {"messages": AIMessage("Wait")} if state["facts"][-1].endswith("b") else {}

    bot = deploy(chain(noting, *[talk] * 10, telling), max_per_user=10)
    for text, actor in (("x", "U2"), ("a", "U1"), ("b", "U1"), ("y", "U2")):
        bot.dispatch(mention(text, actor=actor))
    assert bot.posted[-1].text == "x U1: a U1: b y"


def test_a_node_may_run_another_graph_in_its_own_turn(make_bot, model):
    bot, posted = make_bot(transcripts=TranscriptsConfig()), []
    model.script += [says("Inner")]

    @bot.on_message
    async def answer(thread, message):
        async def delegate(state):
            posted.append(await langgraph.run(thread, chain(noting, speak), message, name="inner"))

        posted.append(await langgraph.run(thread, chain(noting, delegate, telling), message))

    bot.dispatch(mention("a"))
    assert texts(posted) == ["Inner", "a"] and bot.usage()[0].requests == 1


def test_a_turn_that_overlaps_another_adds_to_its_state(make_bot):
    def overlapping(state):
        if state["facts"] == ["a"]:
            bot.dispatch(mention("b"))

    bot, posted = make_bot(transcripts=TranscriptsConfig(), concurrency="parallel"), []
    graph = chain(noting, overlapping, telling)

    @bot.on_message
    async def answer(thread, message):
        posted.append(await langgraph.run(thread, graph, message))

    bot.dispatch(mention("a")), bot.dispatch(mention("c"))
    assert texts(posted) == ["b", "a", "b a c"]


@pytest.mark.backends(*backends.ALL)
def test_turns_that_end_at_once_all_add_to_the_state(make_bot):
    bot = make_bot(transcripts=TranscriptsConfig(), concurrency="parallel")
    together = asyncio.Barrier(5)

    @bot.on_message
    async def answer(thread, message):
        async def wait(state):
            if message.text != "last":
                await together.wait()

        graph = chain(lambda state: {"facts": [message.text]}, telling, wait)
        await thread.areply(langgraph.stream(thread, graph, message))

    async def crowd():
        await asyncio.gather(*(bot.adispatch(mention(text)) for text in "abcde"))

    with capture_replies(bot) as replies:
        asyncio.run(crowd()), bot.dispatch(mention("last"))
    assert sorted(replies[-1].text.split()) == [*"abcde", "last"]
    assert [each.role for each in bot.transcripts.list("web:U1")].count("assistant") == 6


@pytest.mark.parametrize("how", ["deleted", "erased", "decided, then erased"])
@pytest.mark.parametrize("copy_in", [None, "state", "messages"])
def test_no_approval_brings_back_what_was_deleted(deploy, model, copy_in, how):
    kit = Kit(GRAPH, [], None)
    redacting = [middleware.PIIMiddleware("email")] * (copy_in == "messages")
    is_agent = copy_in != "state"
    bot = deploy(
        kit.agent(kit.pay(), middleware=redacting) if is_agent else chain(noting, asking, speak)
    )
    model.script += [says("A"), *[calls("pay", amount=1)] * is_agent, says("B"), says("C")]
    bot.dispatch(mention("my secret", actor="U2")), bot.dispatch(mention("pay a@example.com"))
    approve = click(bot.posted[1].buttons["approve"])
    outcome = how.startswith("decided") and bot.dispatch(approve)
    bot.delete_message("c", "my secret") if how == "deleted" else bot.erase_user("web:U2")
    model.requests.clear()
    is_withdrawn = copy_in and not outcome
    assert (outcome or bot.dispatch(approve)) == ("expired" if is_withdrawn else "queued")
    bot.dispatch(mention("later"))
    exported = bot.export_user("web:U1")
    kept = [b64decode(each) for each in re.findall(r"'changes': '(.*?)'", str(exported))]
    assert model.requests and "my secret" not in f"{model.requests} {exported} {kept}"


def test_an_erasure_reaches_a_state_that_has_outlived_the_message(deploy):
    bot = deploy(chain(noting, telling), max_per_user=4)
    for text, actor in (("my secret", "U2"), ("a", "U1"), ("x", "U2"), ("y", "U2")):
        bot.dispatch(mention(text, actor=actor))
    bot.erase_user("web:U2"), bot.dispatch(mention("later"))
    assert bot.posted[-1].text == "later"


def test_a_stop_loses_nothing_that_follows_a_nodes_own_interrupt(deploy, model):
    model.script += [529, says("Draft")]
    bot = deploy(chain(noting, asking, speak, telling))
    bot.dispatch(mention("pay")), bot.dispatch(click(bot.posted[0].buttons["approve"]))
    assert bot.cancel("c") == 0
    advance(bot, 1000)
    assert bot.posted[-1].text == "pay True"


def test_what_a_finished_node_did_to_its_thread_stands(make_bot):
    bot, ran, threads = make_bot(transcripts=TranscriptsConfig(), retry=Retry()), [], []

    def first(state):
        threads[-1].schedule("later", after=500), threads[-1].show(Card("seen", 1, text="Card"))
        threads[-1].update_state(lambda count: (count or 0) + 1)

    def second(state):
        threads[-1].update_state(lambda count: count + 10)
        assert threads[-1].attempt > 1
        return {"messages": AIMessage("Done")}

    graph = chain(first, second)
    bot.on_timer("later")(lambda thread, timer: ran.append(thread.state()))

    @bot.on_message
    async def answer(thread, event):
        threads.append(thread)
        await thread.areply(langgraph.stream(thread, graph, event))

    with capture_replies(bot):
        bot.dispatch(mention()), advance(bot, 1000)
    assert ran == [11]
    assert bot.transcripts.list("web:U1")[-1].parts == [Card("seen", 1, text="Card"), "Done"]


@pytest.mark.parametrize("takes", [0, 0.2])
def test_a_call_beside_one_that_interrupts_its_node_runs_once(deploy, model, takes):
    kit = Kit(GRAPH, ran := [], None)

    async def look(order: int):
        ran.append(f"look {order}")
        return await asyncio.sleep(takes, "found")

    def pay():
        return f"paid: {interrupt('Pay?')}"

    graph = StateGraph(State).add_sequence(
        [speak, ToolNode([*map(kit.tool, (look, pay))]), telling]
    )
    model.script += [[calls("look", order=1), calls("pay")]]
    bot = deploy(graph.add_edge(START, "speak").compile())
    bot.dispatch(mention()), bot.dispatch(click(bot.posted[0].buttons["deny"]))
    assert ran == ["look 1"] and "paid: False" in str(bot.export_user("web:U1")["transcripts"])


@pytest.mark.parametrize("asks_in", ["call", "subgraph", "task"])
@pytest.mark.parametrize("slow", ["small", "large", "both"])
def test_each_call_of_one_node_gets_the_answer_to_its_own_question(deploy, model, slow, asks_in):
    kit = Kit(GRAPH, ran := [], None)

    async def ask(name):
        await asyncio.sleep(0.05 * (name == "large" and slow != "small"))
        if asks_in == "task":
            is_approved = await task(lambda name: interrupt(f"{name}?"), name="ask")(name)
        elif asks_in == "subgraph":
            inner = chain(lambda state: {"facts": [interrupt(f"{name}?")]})
            [is_approved] = (await inner.ainvoke({"messages": [], "facts": []}))["facts"]
        else:
            is_approved = interrupt(f"{name}?")
        await asyncio.sleep(0.2 * (name == "small" and slow != "large"))
        ran.append((name, is_approved))

    async def small():
        await ask("small")

    async def large():
        await ask("large")

    tools = ToolNode([*map(kit.tool, (small, large))])
    graph = StateGraph(State).add_sequence([speak, tools, telling]).add_edge(START, "speak")
    model.script += [[calls("small"), calls("large")]]
    (bot := deploy(graph.compile())).dispatch(mention())
    while (last := bot.posted[-1]).buttons:
        bot.dispatch(click(last.buttons["approve" if last.text == "small?" else "deny"]))
        assert bot.posted[-1] is not last
    assert sorted(texts(bot.posted[:-1])) == ["large?", "small?"]
    assert sorted(ran) == [("large", False), ("small", True)]


def test_a_node_that_its_retry_policy_runs_again_keeps_its_answers(deploy):
    errors = [ConnectionError(), None, ConnectionError()]

    def ask(state):
        if errors and (error := errors.pop()):
            raise error
        return {"facts": [str(interrupt("One?")), str(interrupt("Two?"))]}

    graph = StateGraph(State).add_node(
        ask, retry_policy=RetryPolicy(initial_interval=0, jitter=False)
    )
    bot = deploy(
        graph.add_node(telling).add_edge(START, "ask").add_edge("ask", "telling").compile()
    )
    bot.dispatch(mention())
    for choice in ("approve", "deny"):
        bot.dispatch(click(bot.posted[-1].buttons[choice]))
    assert texts(bot.posted) == ["One?", "Two?", "True False"]


@pytest.mark.parametrize("blocks_the_loop", [False, True])
def test_a_sync_request_is_counted_and_held_to_its_budget(deploy, model, blocks_the_loop):
    async def speak_on_the_loop(state):
        return speak(state)

    model.script += [says("A"), says("B")]
    nodes = [speak_on_the_loop] if blocks_the_loop else [speak, speak]
    bot = deploy(chain(*nodes), [Budget(per="user", tokens=100)])
    bot.dispatch(mention("a")), bot.dispatch(mention("b"))
    assert len(model.requests) == bot.usage()[0].requests == 1


def test_a_request_that_gets_past_a_spent_budget_is_counted_and_ends_the_run(deploy, model):
    async def speak_on_the_loop(state):
        return speak(state)

    model.script += [says("A"), says("B")]
    bot = deploy(chain(*[speak_on_the_loop] * 4), [Budget(per="user", tokens=50)])
    bot.dispatch(mention("a"))
    assert len(model.requests) == bot.usage()[0].requests == 2 and not bot.posted


def test_no_middleware_makes_an_answer_of_a_spent_budget(deploy, model):
    model.script += [calls("look", order=1)]
    retrying = [middleware.ModelRetryMiddleware(initial_delay=0.01)]
    agent = create_agent(chat_model(), [Kit(GRAPH, [], None).look()], middleware=retrying)
    bot = deploy(agent, [Budget(per="user", tokens=50)])
    bot.dispatch(mention("a"))
    assert not bot.posted and "OverBudget" in bot.failed()[0].error


def test_an_edit_takes_back_what_a_node_has_said_before_the_answer(deploy, model):
    model.script += [says("A"), says("B")]
    bot = deploy(chain(noting, telling, speak))
    bot.dispatch(mention("my secret"))
    bot.dispatch(mention("b", replaces=(bot.transcripts.list("web:U1")[-1].turn_id,)))
    assert "assistant: my se" in lines(model.requests[0]) and "my se" not in str(model.requests[1])


def test_an_approved_call_does_not_run_if_no_budget_is_left_to_tell_of_it(deploy, model):
    kit = Kit(GRAPH, ran := [], None)
    model.script += [calls("pay", amount=1)]
    bot = deploy(kit.agent(kit.pay()), [Budget(per="user", tokens=50)])
    bot.dispatch(mention()), bot.dispatch(click(bot.posted[0].buttons["approve"]))
    assert not ran and "OverBudget" in bot.failed()[0].error


@pytest.mark.parametrize("limit", ["ModelCallLimitMiddleware", "ToolCallLimitMiddleware"])
def test_a_limit_of_langchains_fails_the_turn_at_once(deploy, model, limit):
    kit, layer = (
        Kit(GRAPH, [], None),
        getattr(middleware, limit)(run_limit=1, exit_behavior="error"),
    )
    bot = deploy(kit.agent(kit.look(), middleware=[layer]))
    model.script += [calls("look", order=1), calls("look", order=2)]
    bot.dispatch(mention("a"))
    assert "LimitExceededError" in bot.failed()[0].error


@pytest.mark.backends("memory")
def test_words_are_shown_only_where_nothing_can_check_them_later(model, backend):
    def shows(*layers):
        shape = GraphInfo(
            graph := create_agent(chat_model(), [Kit(GRAPH, [], None).look()], middleware=layers)
        )
        assert graph and shape.is_guarded != shape.may_show("model:1")
        return not shape.is_guarded

    prompt = middleware.dynamic_prompt(lambda request: "Hi")
    assert shows(prompt, middleware.ModelRetryMiddleware(), middleware.TodoListMiddleware())
    assert not shows(
        prompt, middleware.wrap_model_call(name="check")(lambda asked, ask: ask(asked))
    )
    assert not shows(middleware.PIIMiddleware("email", apply_to_output=True))
    assert shows(middleware.PIIMiddleware("email", apply_to_tool_results=True))
    assert not shows(type("Own", (middleware.PIIMiddleware,), {})("email"))
    shape = GraphInfo(graph := chain(speak, telling))
    assert graph and [shape.may_show(f"node{at}0:1") for at in (0, 1)] == [False, True]


@pytest.mark.backends("memory")
@pytest.mark.parametrize("has_edge", [True, False])
def test_a_guard_that_no_edge_names_still_keeps_words_from_being_shown(backend, has_edge):
    def shows(name, node):
        builder = StateGraph(State).add_node("model", speak).add_node(name, node)
        if has_edge:  # Otherwise the model's node could return a Command.
            builder.add_conditional_edges("model", lambda state: name)
        graph = builder.add_edge(START, "model").compile()
        return GraphInfo(graph).may_show("model:1")

    assert not shows("guard", speak) and shows("tools", ToolNode([]))


@pytest.mark.backends("memory")
@pytest.mark.parametrize("edges", ["router", "loop"])
def test_a_graph_with_an_undeclared_route_and_no_guard_shows_its_words(backend, edges):
    builder = StateGraph(State)
    for name in ("first", "model", "other"):
        builder.add_node(name, speak)
    builder.add_edge(START, "first")
    if edges == "router":
        builder.add_conditional_edges("first", lambda state: END)
        builder.add_edge("model", END).add_edge("other", END)
    else:
        builder.add_edge("first", "model").add_edge("other", "model")
        builder.add_conditional_edges("model", lambda state: END)
    shape = GraphInfo(graph := builder.compile())
    assert graph and shape.may_show("model:1") and not shape.may_show("first:1")


@pytest.mark.backends("memory")
@pytest.mark.parametrize("has_way_out", [True, False])
def test_a_node_with_no_declared_way_out_may_go_to_a_guard(backend, has_way_out):
    builder = StateGraph(State).add_node("model", speak).add_node("guard", speak)
    builder.add_edge(START, "guard")
    builder.add_conditional_edges("guard", lambda state: END, ["model", END])
    if has_way_out:
        builder.add_edge("model", END)
    shape = GraphInfo(graph := builder.compile())
    assert graph and shape.may_show("model:1") == has_way_out
