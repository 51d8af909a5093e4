"""With AGENT_MODEL set, a real model answers, through pydantic-ai."""

from functools import partial

from django.conf import settings
from pydantic_ai import Agent, RunContext

from chat_state import Action, Message, Thread
from chat_state.contrib.pydantic_ai import run
from example_project.support import page, refunds
from example_project.support.replies import ATOMIC, LABELS, platform_of, show_received

agent = Agent(
    settings.AGENT_MODEL,
    deps_type=Thread,
    instructions="You are a shop's support. Answer briefly, in plain text.",
    defer_model_check=True,  # So that a command such as migrate needs no key.
)


@agent.tool(requires_approval=True)
async def refund(context: RunContext[Thread], order: int) -> str:
    """Pay an order back."""
    thread = context.deps
    if not 0 <= order < 10**9:
        return "There is no such order."
    pay = partial(refunds.settle, thread, str(thread.user_id), order, approved=True)
    return await thread.aonce(f"pay {context.tool_call_id}", pay, atomic=ATOMIC)


async def answer(thread: Thread, event: Message | Action) -> None:
    await thread.aonce("show", lambda: show_received(event), atomic=ATOMIC)
    await thread.asubscribe()
    said = await run(thread, agent, event, deps=thread)
    if platform := platform_of(thread):
        module, client = platform
        await module.areply(thread, client, said.text, buttons=said.buttons, labels=LABELS)
    else:
        show = partial(page.show_reply, thread, said.text, said.buttons)
        await thread.aonce("post", show, atomic=ATOMIC)
