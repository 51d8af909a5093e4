"""The agent, with tools that need approval, set a timer, show a card, and ask for a person."""

import asyncio
from functools import partial
from typing import Annotated

from django.conf import settings
from pydantic import Field
from pydantic_ai import Agent, RunContext

from chat_state import Card, Source, Thread
from example_project.support import refunds, script

agent = Agent(
    settings.AGENT_MODEL or script.model,
    deps_type=Thread,
    instructions="You are a shop's support. Answer briefly, in Markdown.",
    defer_model_check=True,  # So that a command such as migrate needs no key.
)


# Whoever asked may approve. A real shop would pass approval={"allowed": "staff"} to stream.
@agent.tool(requires_approval=True)
async def refund(context: RunContext[Thread], order: Annotated[str, Field(max_length=40)]) -> str:
    """Pay an order back."""
    pay = partial(refunds.pay, context.deps, order)
    # A step in Redis can share no transaction with our rows. Their unique key must do then.
    return await context.deps.aonce(
        f"pay {context.tool_call_id}", pay, atomic=not settings.REDIS_URL
    )


@agent.tool
async def remind(
    context: RunContext[Thread], seconds: Annotated[int, Field(ge=0, le=10**8)]
) -> str:
    """Remind the customer after so many seconds."""
    key = f"{context.deps.turn_id} {context.tool_call_id}"
    await context.deps.aschedule("remind", after=seconds, key=key)
    return f"I will remind you in {seconds} seconds."


@agent.tool
async def ask_for_person(context: RunContext[Thread], reason: str) -> str:
    """Ask a member of staff to take the conversation over."""
    await context.deps.aask_for_staff(reason)
    return "I have asked a colleague to join us."


@agent.tool
async def track(context: RunContext[Thread], order: Annotated[str, Field(max_length=40)]) -> str:
    """Find out where an order's parcel is."""
    steps = ["Asking the shop", "Asking the depot", "Asking the driver", "Found in the van"]
    for number, step in enumerate(steps, 1):
        data = {"order": order, "step": step, "done": number, "of": len(steps)}
        await context.deps.ashow(Card("parcel", data, id=order, text=f"Order {order}: {step}"))
        await asyncio.sleep(settings.THINKING_SECONDS)
    await context.deps.ashow(Source("/shipping/", "How we ship"))
    return f"Order {order} arrives today."
