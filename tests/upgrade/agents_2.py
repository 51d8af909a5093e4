"""Run as a script on the release that wrote format 2, this leaves a history and an open approval.

The test imports the same bot, on today's code.
"""

import json
import sys
from importlib import import_module

from chat_state import Channel, Click, Message, StoreConfig, TranscriptsConfig, get_store


def agent_of(framework, store):
    async def look_up(order: int):
        await store.alist_append("ran", f"look_up {order}")
        return {"total": order}

    async def refund(order: int):
        await store.alist_append("ran", f"refund {order}")
        return "paid"

    if framework == "pydantic_ai":
        pai = import_module("pydantic_ai")
        tools = [look_up, pai.Tool(refund, requires_approval=True)]
        return pai.Agent("openai-responses:gpt-4o", tools=tools)
    agents = import_module("agents")
    tools = [agents.function_tool(look_up), agents.function_tool(refund, needs_approval=True)]
    return agents.Agent("shop", model="gpt-4o", tools=tools)


def bot_of(framework, store):
    bot = Channel("bot", store=StoreConfig(adapter=store, transcripts=TranscriptsConfig()))

    @bot.on_message
    @bot.on_action("agent")
    async def answer(thread, event):
        run = import_module(f"chat_state.contrib.{framework}").run
        reply = await run(thread, agent_of(framework, store), event)
        await store.aset(thread.conversation, [reply.text, reply.buttons.get("approve")])

    return bot


def send(bot, conversation, text):
    return bot.dispatch(
        Message(id=text, conversation=conversation, text=text, actor="U1", is_mention=True)
    )


def approve(bot, conversation, token=None):
    token = token or bot.store.get(conversation)[1]
    return bot.dispatch(Click(id=token, conversation=conversation, token=token, actor="U1"))


if __name__ == "__main__":
    import django
    from django.conf import settings
    from django.core.management import call_command

    settings.configure(**json.loads(sys.argv[1]))
    django.setup()
    call_command("migrate", verbosity=0)
    released = bot_of(sys.argv[2], get_store())
    send(released, "c", "Where is 1?"), send(released, "c", "Refund 2 and 3")
    approve(released, "c"), send(released, "d", "Refund 4")
