"""One agent in either framework, with the real clients, and what its tools and its bot did."""

import base64
from datetime import date
from decimal import Decimal

import agents
import pydantic_ai
import pytest
from langchain.agents import create_agent, middleware
from langchain_core.exceptions import ModelRefusalError
from langchain_core.tools import ToolException
from langchain_core.tools import tool as langchain_tool
from langchain_openai import ChatOpenAI

from chat_state import Retry, TranscriptsConfig
from chat_state.contrib import langgraph as ours_langgraph
from chat_state.contrib import openai_agents as ours_openai
from chat_state.contrib import pydantic_ai as ours_pydantic

FRAMEWORKS = {
    "pydantic_ai": ours_pydantic,
    "openai_agents": ours_openai,
    "langgraph": ours_langgraph,
}
PIXELS = b"\x89PNG\r\n\x1a\n\xff\x00"
IMAGE = f"data:image/png;base64,{base64.b64encode(PIXELS).decode()}"


def chat_model(name="gpt-4o"):
    return ChatOpenAI(model=name, use_responses_api=True, max_retries=0)


not_a_graph = pytest.mark.parametrize("shop", ["pydantic_ai", "openai_agents"], indirect=True)


class Shop:
    def __init__(self, framework, make_bot):
        self.framework, self.make_bot = framework, make_bot
        self.name = framework.__name__.rpartition(".")[2]
        self.is_openai = framework is ours_openai
        self.is_graph, self.middleware = framework is ours_langgraph, []
        self.ran, self.posted, self.failures, self.is_guarded = [], [], 0, True
        self.tools, self.options, self.thread = {}, {}, None
        self.validators = []

    def tool(self, fn):
        """Adds it, or replaces the one of its name."""
        self.tools[fn.__name__] = fn

    def guard(self, passes):
        """Adds an output guardrail. ``passes(output)`` is async."""

        async def guardrail(context, agent, output):
            return agents.GuardrailFunctionOutput(None, not await passes(output))

        async def validator(output):
            if not await passes(output):
                raise pydantic_ai.exceptions.ContentFilterError("Refused")
            return output

        @middleware.after_agent
        async def check(state, runtime):
            if not await passes(str(state["messages"][-1].text)):
                raise ModelRefusalError("Refused")

        self.middleware.append(check)
        if self.is_openai:
            self.options["output_guardrails"] = [agents.output_guardrail(guardrail)]
        self.validators.append(validator)

    def agent(self):
        async def look_up(order: int):
            self.ran.append(f"look_up {order}")
            if order < 0:
                raise (ToolException if self.is_graph else pydantic_ai.ModelRetry)("No such order")
            return {"total": Decimal("19.90"), "sent": date(2030, 1, 2)}

        async def refund(order: int, note: str):
            self.ran.append(f"refund {order}")
            return "paid"

        async def photo():
            if self.is_openai:
                return agents.ToolOutputImage(image_url=IMAGE)
            if self.is_graph:
                return [self.image()]
            return pydantic_ai.BinaryContent(PIXELS, media_type="image/png")

        named = {"look_up": look_up, "refund": refund, "photo": photo} | self.tools
        guards = {fn: self.is_guarded and name == "refund" for name, fn in named.items() if fn}
        options = {"instructions": "The secret rules.", **self.options}
        if self.is_graph:
            tools = [langchain_tool(fn, description=fn.__name__) for fn in guards]
            for each in tools:
                each.handle_tool_error = True
            asks = {fn.__name__: each for fn, each in guards.items()}
            human = middleware.HumanInTheLoopMiddleware(asks, interrupt_mode="per_call")
            layers = [human, *self.middleware]
            return create_agent(chat_model(), tools, middleware=layers, **self.options)
        if not self.is_openai:
            tools = [pydantic_ai.Tool(fn, requires_approval=each) for fn, each in guards.items()]
            agent = pydantic_ai.Agent("openai-responses:gpt-4o", tools=tools, **options)
            for validator in self.validators:
                agent.output_validator(validator)
            return agent
        tools = [agents.function_tool(fn, needs_approval=each) for fn, each in guards.items()]
        billing = agents.handoff(agents.Agent("billing", model="gpt-4o", tools=tools))
        return agents.Agent("shop", model="gpt-4o", tools=tools, handoffs=[billing], **options)

    def image(self, url=None):
        if self.is_openai:
            return {"type": "input_image", "image_url": url or IMAGE}
        if self.is_graph:
            return {"type": "image_url", "image_url": {"url": url or IMAGE}}
        if url:
            return pydantic_ai.ImageUrl(url)
        return pydantic_ai.BinaryContent(PIXELS, media_type="image/png")

    def deploy(self, kept=None, concurrency="serial", lock_ttl=60, budgets=(), **options):
        bot = self.make_bot(
            transcripts=kept or TranscriptsConfig(),
            retry=Retry(delay=10, patience=600),
            concurrency=concurrency,
            lock_ttl=lock_ttl,
            budgets=budgets,
        )

        @bot.on_message
        @bot.on_action("agent")
        async def answer(thread, event):
            self.thread = thread
            reply = await self.framework.run(thread, self.agent(), event, **options)
            await thread.aonce("post", lambda: self.posted.append(reply))
            if thread.attempt <= self.failures:
                raise OSError

        return bot
