"""Agents to run in the plain framework and in ``run``. Each case gives the model's script too."""

import asyncio
import json
from typing import NamedTuple

import agents
import pydantic_ai as pai
from agents.mcp import MCPServerStreamableHttp
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.tools import tool as langchain_tool
from pydantic import BaseModel
from pydantic_ai.capabilities import Hooks
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.models.openai import OpenAICompaction

from tests.agents.shop import chat_model
from tests.support.models import calls, says, summary, thinks

CASES = {}
MODEL = "openai-responses:gpt-5.2"
NEXT = says("You are welcome")


class Case(NamedTuple):
    agent: object
    script: list
    options: dict = {}
    """For the framework's own run."""
    denied: tuple = ()
    servers: tuple = ()
    messages: tuple = ("Please", "Thanks")


class Ticket(BaseModel):
    number: int


def case(*frameworks):
    def register(make):
        CASES.update({f"{make.__name__}-{each}": (each, make) for each in frameworks})

    return register


PAI, OPENAI, GRAPH = "pydantic_ai", "openai_agents", "langgraph"
BOTH, ALL = (PAI, OPENAI), (PAI, OPENAI, GRAPH)


class Kit:
    """Tools that note each run of theirs."""

    def __init__(self, framework, ran, mcp_url):
        self.is_openai, self.ran, self.mcp_url = framework == OPENAI, ran, mcp_url
        self.is_graph = framework == GRAPH

    def tool(self, fn, approval=False, **options):
        if self.is_graph:
            made = langchain_tool(fn, description=fn.__name__, **options)
            made.metadata = {"asks": approval}
            return made
        if self.is_openai:
            return agents.function_tool(fn, needs_approval=approval, **options)
        return pai.Tool(fn, requires_approval=approval, **options)

    def agent(self, *tools, name="shop", **options):
        if self.is_graph:
            asks = {each.name: each.metadata["asks"] for each in tools}
            human = HumanInTheLoopMiddleware(asks, interrupt_mode=options.pop("mode", "batched"))
            options["middleware"] = [human, *options.get("middleware", ())]
            return create_agent(chat_model("gpt-5.2"), tools, system_prompt=name, **options)
        if self.is_openai:
            return agents.Agent(name, model="gpt-5.2", tools=[*tools], instructions=name, **options)
        return pai.Agent(MODEL, tools=tools, instructions=name, **options)

    def look(self, **options):
        def look(order: int):
            self.ran.append(f"look {order}")
            return {"order": order, "items": ["a", None, 1.5]}

        return self.tool(look, **options)

    def pay(self, approval=True, **options):
        async def pay(amount: int = 5000):
            self.ran.append(f"pay {amount}")
            return "paid"

        return self.tool(pay, approval, **options)


@case(*ALL)
def parallel_calls_and_reasoning(kit):
    both = [thinks(), calls("look", order=1), calls("look", order=2)]
    return Case(
        kit.agent(kit.look()),
        [both, [thinks(), calls("look", order=3)], [thinks(), says("Ok")], NEXT],
    )


@case(*ALL)
def two_approvals_beside_a_plain_call(kit):
    first = [calls("look", order=1), calls("pay", amount=1)]
    script = [first, calls("pay", amount=2), says("Ok"), NEXT]
    return Case(kit.agent(kit.look(), kit.pay()), script, denied=(2,))


@case(*ALL)
def bad_arguments(kit):
    return Case(
        kit.agent(kit.look()), [calls("look", order="x"), calls("look", order=1), says("Ok"), NEXT]
    )


@case(*BOTH)
def structured_output(kit):
    last = says('{"number": 7}') if kit.is_openai else calls("final_result", number=7)
    again = says('{"number": 8}') if kit.is_openai else calls("final_result", number=8)
    return Case(kit.agent(kit.look(), output_type=Ticket), [calls("look", order=1), last, again])


@case(*BOTH)
def a_limit_on_requests_across_an_approval(kit):
    limit = (
        {"max_turns": 2} if kit.is_openai else {"usage_limits": pai.UsageLimits(request_limit=2)}
    )
    script = [calls("pay", amount=1), calls("look", order=1)]
    return Case(kit.agent(kit.look(), kit.pay()), script, limit, messages=("Please",))


@case(*BOTH)
def mcp_then_an_approval(kit):
    script = [calls("book", day=3), calls("pay", amount=1), says("Ok"), NEXT]
    if not kit.is_openai:
        return Case(kit.agent(kit.pay(), toolsets=[MCPToolset(kit.mcp_url)]), script)
    server = MCPServerStreamableHttp({"url": kit.mcp_url})
    return Case(kit.agent(kit.pay(), mcp_servers=[server]), script, servers=(server,))


@case(*BOTH)
def a_timeout_then_an_approval(kit):
    async def hang():
        kit.ran.append("hang")
        await asyncio.Event().wait()

    script = [calls("hang"), calls("pay", amount=1), says("Ok"), NEXT]
    return Case(kit.agent(kit.tool(hang, timeout=0.01), kit.pay()), script)


@case(*BOTH)
def compaction_by_the_server(kit):
    script = [[summary(), calls("look", order=1)], says("Ok"), NEXT]
    return Case(
        kit.agent(kit.look(), **{} if kit.is_openai else {"capabilities": [OpenAICompaction()]}),
        script,
    )


@case(PAI)
def compaction_on_request(kit):
    compaction = OpenAICompaction(trigger=lambda messages: "Second" in str(messages[-1]))
    script = [says("One"), summary(), calls("look", order=1), says("Two"), NEXT]
    agent = kit.agent(kit.look(), capabilities=[compaction])
    return Case(agent, script, messages=("First", "Second", "Third"))


@case(PAI)
def conditional_approval(kit):
    async def pay(ctx: pai.RunContext, amount: int):
        kit.ran.append(f"check {amount} {ctx.tool_call_approved}")
        if amount > 10 and not ctx.tool_call_approved:
            raise pai.ApprovalRequired
        return "paid"

    script = [*(calls("pay", amount=amount) for amount in (1, 50, 60)), says("Ok"), NEXT]
    return Case(kit.agent(kit.tool(pay)), script, denied=(60,))


@case(PAI)
def an_output_function_that_asks_again(kit):
    def file(number: int) -> Ticket:
        kit.ran.append(f"file {number}")
        if number < 0:
            raise pai.ModelRetry("Not below zero")
        return Ticket(number=number)

    script = [calls("final_result", number=number) for number in (-1, 1, 2)]
    return Case(kit.agent(output_type=file), script)


@case(PAI)
def a_validator_that_asks_again(kit):
    agent = kit.agent()

    @agent.output_validator
    def polite(text: str) -> str:
        if text == "No":
            raise pai.ModelRetry("Be polite")
        return text

    return Case(agent, [says("No"), says("Sorry, no"), NEXT])


@case(PAI)
def a_limit_on_tool_calls(kit):
    script = [calls("look", order=1), calls("pay", amount=1), calls("look", order=2)]
    options = {"usage_limits": pai.UsageLimits(tool_calls_limit=2)}
    return Case(kit.agent(kit.look(), kit.pay()), script, options, messages=("Please",))


@case(PAI)
def a_spent_budget_of_retries(kit):
    async def find(name: str):
        kit.ran.append(name)
        raise pai.ModelRetry("Nobody")

    return Case(
        kit.agent(kit.tool(find)), [calls("find", name=n) for n in "ab"], messages=("Please",)
    )


@case(PAI)
def a_return_with_content_and_more_tools(kit):
    async def unlock():
        kit.ran.append("unlock")
        return pai.ToolReturn("open", content="The small print", tools=["look"], metadata={"a": 1})

    agent = kit.agent(kit.tool(unlock), kit.look(defer_loading=True), kit.pay())
    return Case(
        agent, [calls("unlock"), calls("pay", amount=1), calls("look", order=1), says("Ok"), NEXT]
    )


@case(PAI)
def hooks_that_hide_a_result_and_recover_from_an_error(kit):
    async def break_down():
        kit.ran.append("break")
        raise KeyError

    hooks = Hooks(
        after_tool_execute=lambda ctx, *, result, **_: str(result).replace("items", "***"),
        tool_execute_error=lambda ctx, **_: "It broke",
    )
    agent = kit.agent(kit.look(), kit.tool(break_down), kit.pay(), capabilities=[hooks])
    both = [calls("look", order=1), calls("break_down")]
    return Case(agent, [both, calls("pay", amount=1), says("Ok"), NEXT])


@case(PAI)
def an_agent_inside_a_tool(kit):
    async def research(ctx: pai.RunContext):
        return (await kit.agent(name="inner").run("Find out", usage=ctx.usage)).output

    script = [calls("research"), says("Found"), calls("pay", amount=1), says("Ok"), NEXT]
    return Case(kit.agent(kit.tool(research), kit.pay()), script)


@case(PAI)
def a_streamed_response(kit):
    async def listen(ctx, events):
        async for _ in events:
            pass

    script = [calls("look", order=1), calls("pay", amount=1), says("Ok"), NEXT]
    return Case(kit.agent(kit.look(), kit.pay()), script, {"event_stream_handler": listen})


@case(OPENAI)
def conditional_approval_of_a_default(kit):
    async def is_large(context, arguments, call_id):
        return arguments.get("amount", 0) > 100

    script = [calls("pay", amount=1), calls("pay"), says("Ok"), NEXT]
    return Case(kit.agent(kit.pay(is_large, strict_mode=False)), script)


@case(OPENAI)
def nested_approvals(kit):
    inner = kit.agent(kit.look(), kit.pay(), name="inner").as_tool("billing", "Pays")
    within = [calls("look", order=1), calls("pay", amount=1), calls("pay", amount=2), says("Half")]
    script = [calls("billing", input="Pay"), *within, calls("pay", amount=3), says("Ok"), NEXT]
    return Case(kit.agent(inner, kit.pay()), script, denied=(2,))


@case(OPENAI)
def a_nested_agent_that_fails(kit):
    inner = kit.agent(kit.look(), name="inner").as_tool("billing", "Pays")
    script = [calls("billing", input="Pay"), calls("look", order=1), 400, calls("pay", amount=3)]
    return Case(kit.agent(inner, kit.pay()), [*script, says("Ok"), NEXT])


@case(OPENAI)
def a_handoff(kit):
    agent = kit.agent(handoffs=[kit.agent(kit.pay(), name="billing")])
    return Case(agent, [calls("transfer_to_billing"), calls("pay", amount=1), says("Ok"), NEXT])


@case(OPENAI)
def an_mcp_tool_that_needs_approval(kit):
    server = MCPServerStreamableHttp({"url": kit.mcp_url}, require_approval="always")
    return Case(
        kit.agent(mcp_servers=[server]), [calls("book", day=3), says("Ok"), NEXT], servers=(server,)
    )


@case(OPENAI)
def stop_on_first_tool(kit):
    agent = kit.agent(kit.look(), tool_use_behavior="stop_on_first_tool", output_type=Ticket)
    return Case(agent, [calls("look", order=1), calls("look", order=2)])


@case(OPENAI)
def items_that_the_client_does_not_know(kit):
    bare = says("Ok")
    del bare["content"][0]["annotations"]
    new = {"type": "novelty", "id": "nv_1", "text": "?"}
    return Case(kit.agent(kit.pay()), [[new, calls("pay", amount=1)], bare], messages=("Please",))


@case(OPENAI)
def tool_guardrails(kit):
    @agents.tool_input_guardrail
    def no_13(data):
        is_13 = json.loads(data.context.tool_arguments)["order"] == 13
        return (
            agents.ToolGuardrailFunctionOutput.reject_content("Not that")
            if is_13
            else agents.ToolGuardrailFunctionOutput.allow()
        )

    @agents.tool_output_guardrail
    def hide(data):
        return agents.ToolGuardrailFunctionOutput.reject_content("Hidden")

    look = kit.look(tool_input_guardrails=[no_13], tool_output_guardrails=[hide])
    three = [calls("look", order=13), calls("look", order=1), calls("pay", amount=1)]
    return Case(kit.agent(look, kit.pay()), [three, says("Ok"), NEXT])


@case(OPENAI)
def an_output_guardrail(kit):
    @agents.output_guardrail
    async def trip(context, agent, output):
        return agents.GuardrailFunctionOutput(None, tripwire_triggered=True)

    agent = kit.agent(kit.look(), output_guardrails=[trip])
    return Case(agent, [calls("look", order=1), says("Rude")], messages=("Please",))


@case(OPENAI)
def a_hosted_mcp_tool_that_needs_approval(kit):
    where = {"type": "mcp", "server_label": "crm", "server_url": kit.mcp_url}
    request = {"type": "mcp_approval_request", "id": "mcpr_1", "server_label": "crm"}
    script = [request | {"name": "book", "arguments": "{}"}, says("Ok"), NEXT]
    return Case(kit.agent(agents.HostedMCPTool(where | {"require_approval": "always"})), script)


@case(OPENAI)
def a_run_config_as_a_dict(kit):
    options = {"run_config": {"model": "gpt-5.1", "reasoning_item_id_policy": "omit"}}
    script = [[thinks(), calls("look", order=1)], calls("pay", amount=1), says("Ok"), NEXT]
    return Case(kit.agent(kit.look(), kit.pay()), script, options)
