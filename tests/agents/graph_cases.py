"""More cases for ``test_comparison``: what only a graph can do."""

import operator
from typing import Annotated

from langchain.agents import middleware
from langchain.agents.structured_output import ToolStrategy
from langchain_core.messages import AIMessage, RemoveMessage, SystemMessage, ToolMessage
from langchain_core.tools import InjectedToolCallId
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, interrupt

from tests.agents.cases import GRAPH, NEXT, Case, Ticket, case
from tests.agents.shop import chat_model
from tests.support.models import calls, says


class State(MessagesState):
    facts: Annotated[list, operator.add]


def chain(*nodes):
    """A list among the nodes runs in parallel."""
    graph, last = StateGraph(State), [START]
    for number, step in enumerate(nodes):
        names = []
        for at, node in enumerate(step if isinstance(step, list) else [step]):
            names.append(f"node{number}{at}")
            graph.add_node(names[-1], node).add_edge(last[0] if len(last) == 1 else last, names[-1])
        last = names
    return graph.add_edge(last[0], END).compile()


def speak(state):
    """It is sync, so LangGraph runs it in a thread."""
    facts = SystemMessage(f"Facts: {sorted(state['facts'])}")
    return {"messages": chat_model().invoke([facts, *state["messages"]])}


def finds(kit, fact):
    async def find(state):
        kit.ran.append(fact)
        return {"facts": [fact]}

    return find


@case(GRAPH)
def a_structured_response(kit):
    script = [calls("look", order=1), calls("Ticket", number=7), calls("Ticket", number=8)]
    return Case(kit.agent(kit.look(), response_format=ToolStrategy(Ticket)), script)


@case(GRAPH)
def an_approval_for_each_call(kit):
    script = [[calls("look", order=1), calls("pay", amount=1)], calls("pay", amount=2)]
    agent = kit.agent(kit.look(), kit.pay(), mode="per_call")
    return Case(agent, [*script, says("Ok"), NEXT], denied=(2,))


@case(GRAPH)
def parallel_nodes_and_state_that_lasts(kit):
    return Case(chain([finds(kit, "a"), finds(kit, "b")], speak), [says("Ok"), NEXT])


@case(GRAPH)
def a_subgraph_that_asks(kit):
    script = [calls("look", order=1), calls("pay", amount=1), says("Ok"), NEXT]
    return Case(chain(finds(kit, "a"), kit.agent(kit.look(), kit.pay())), script)


@case(GRAPH)
def two_interrupts_in_one_node_beside_another(kit):
    async def ask(state):
        return {"facts": [f"{n} {interrupt({'amount': n})}" for n in (1, 2)]}

    return Case(chain([ask, finds(kit, "a")], speak), [says("Ok")], denied=(2,), messages=("Go",))


@case(GRAPH)
def a_loop_of_ones_own_with_a_command(kit):
    def remember(fact: str, call_id: Annotated[str, InjectedToolCallId]):
        kit.ran.append(fact)
        done = ToolMessage("noted", tool_call_id=call_id)
        return Command(update={"facts": [fact], "messages": [done]})

    graph = StateGraph(State).add_node("speak", speak).add_edge(START, "speak")
    graph.add_node("tools", ToolNode([kit.look(), kit.tool(remember)])).add_edge("tools", "speak")
    graph.add_conditional_edges("speak", tools_condition)
    script = [[calls("look", order=1), calls("remember", fact="x")], says("Ok"), NEXT]
    return Case(graph.compile(), script)


@case(GRAPH)
def an_agent_inside_a_tool_that_asks(kit):
    inner = kit.agent(kit.look(), kit.pay(), name="inner")

    async def billing():
        return (await inner.ainvoke({"messages": "Pay"}))["messages"][-1].text

    within = [calls("look", order=1), calls("pay", amount=1), says("Paid")]
    return Case(kit.agent(kit.tool(billing)), [calls("billing"), *within, says("Ok"), NEXT])


@case(GRAPH)
def middleware_that_redacts_the_users_words(kit):
    agent = kit.agent(kit.look(), middleware=[middleware.PIIMiddleware("email")])
    script = [calls("look", order=1), says("Ok"), NEXT]
    return Case(agent, script, messages=("I am a@example.com", "Thanks"))


@case(GRAPH)
def middleware_that_sums_up(kit):
    summing = middleware.SummarizationMiddleware(
        chat_model(), trigger=("messages", 4), keep=("messages", 1)
    )
    script = [says("One"), says("Two"), says("So far"), says("Three"), says("Then"), NEXT]
    return Case(kit.agent(middleware=[summing]), script, messages=("a", "b", "c", "d"))


@case(GRAPH)
def a_node_that_replaces_the_answer(kit):
    def check(state):
        return {"messages": [RemoveMessage(state["messages"][-1].id), AIMessage("Sorry")]}

    return Case(chain(speak, check), [says("Rude"), NEXT])


@case(GRAPH)
def a_limit_on_requests_in_all_turns(kit):
    limit = middleware.ModelCallLimitMiddleware(thread_limit=2)
    return Case(kit.agent(kit.look(), middleware=[limit]), [calls("look", order=1), says("Ok")])
