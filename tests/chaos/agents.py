"""The crowd's agents: tools, approvals, edits, takeovers and budgets, on a channel of their own.

A step is taken only once its conversation is idle, so that a run with no fault has one outcome.
"""

import os
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from pydantic_ai import Agent, RunContext
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RequestUsage

from chat_state import Budget, Channel, Message, Retry, StoreConfig, TranscriptsConfig
from chat_state.contrib.pages.outlet import PageOutlet
from chat_state.contrib.pydantic_ai import run
from chat_state.exceptions import OverBudget, RetryLater
from chat_state.runtime import registry
from chat_state.stores.ids import digest
from tests.support.events import staff_reply

BUDGET, TOKENS = 10**9, RequestUsage(input_tokens=10, output_tokens=5)
STORIES = [
    ["say"],
    ["look"],
    ["refund", "approve"],
    ["refund", "deny"],
    ["say", "edit"],
    ["take over", "say", "reply", "hand back"],
]
LAST_STORY = ["spend", "say"]


class Step(NamedTuple):
    """Like a platform's event, it may be taken more than once."""

    conversation: str
    number: int
    what: str

    def take(self, channel):
        """False if it has to wait."""
        key, what, id_ = self.conversation, self.what, str(self.number)
        if channel.setup.turns.unfinished(channel.scope.conversation(key), 1):
            return False
        if what in ("approve", "deny"):
            for approval in channel.approvals(key):
                channel.decide(approval.id, what, by="staff")
        elif what == "edit":
            channel.edit_message(key, str(self.number - 1), f"say {id_}, edited")
        elif what == "take over":
            channel.take_over(key, "staff")
        elif what == "hand back":
            channel.hand_back(key)
        elif what == "reply":
            reply = staff_reply(f"reply {id_}", key, user_id=f"web:{key}", dedup_ttl=36_000)
            channel.dispatch(reply)
        elif what == "spend":
            channel.thread(key, user_id=f"web:{key}").record_usage("other", input_tokens=BUDGET)
        else:
            who = {"conversation": key, "actor": key, "is_mention": True}
            with suppress(OverBudget):
                channel.dispatch(Message(id=id_, text=f"{what} {id_}", **who))
        return True


def scripts(rng, steps, conversations):
    """Each begins with every story. Every third user ends with a budget that is spent."""
    for number in range(conversations):
        whats = [what for story in rng.sample(STORIES, len(STORIES)) for what in story]
        while len(whats) < steps / conversations:
            whats += rng.choice(STORIES)
        whats += LAST_STORY * (number % 3 == 0)
        yield [Step(f"a{number}", *each) for each in enumerate(whats)]


def make_channel(store, tape, delivery, lease):
    config = StoreConfig(
        adapter=store,
        concurrency="serial",
        transcripts=TranscriptsConfig(),
        retry=Retry(attempts=10, delay=0.05, max_delay=1),
        lock_ttl=lease,
        dedup_ttl=36_000,
        budgets=[Budget(per="user", tokens=BUDGET)],
    )
    registry.channels.pop("agents", None)
    channel = Channel("agents", store=config, delivery=delivery)
    channel.add_outlet("a", PageOutlet)

    async def look(context: RunContext, number: str):
        return f"found {number}"

    async def refund(context: RunContext, number: str):
        tape.add("refunded", context.deps.conversation, number)
        return f"paid {number}"

    @channel.on_message
    @channel.on_action("agent")
    async def answer(thread, event):
        attempt = (thread.conversation, thread.turn_id, thread.attempt, os.getpid())

        async def model(messages, info):
            """Its words are a digest of all that it is told."""
            if store.durable and tape.path.with_name("outage").exists():
                raise RetryLater
            told = [str(getattr(part, "content", "")) for each in messages for part in each.parts]
            tool, _, number = told[-1].partition(" ")
            tape.add("billed", *attempt)
            if tool in ("look", "refund"):
                part = ToolCallPart(tool, {"number": number}, f"call{number}")
            else:
                part = TextPart(digest(*told)[:8])
            return ModelResponse([part], usage=TOKENS)

        agent = Agent(FunctionModel(model, model_name="mock"))
        agent.tool(look), agent.tool(requires_approval=True)(refund)
        try:
            reply = await run(thread, agent, event, deps=thread, history=8)
        finally:
            tape.add("run ended", *attempt)
        await thread.areply(reply.text, buttons=reply.buttons)

    return channel


def endings(channel, notes, keys):
    refunds = {(key, number) for key, number in notes["refunded"]}
    return {
        key: (
            [(entry.role, entry.text) for entry in channel.transcripts.list(f"web:{key}")],
            sorted(number for each, number in refunds if each == key),
        )
        for key in keys
    }


def wrong_usage(channel, notes, keys):
    """Users whose count is not the model's. A killed run may have left one request uncounted."""
    billed = Counter(key for key, *_ in notes["billed"])
    killed = Counter(key for key, *_ in {*notes["billed"]} - {*notes["run ended"]})

    def is_right(key):
        rows = channel.usage(user_id=f"web:{key}", by="model")
        [row] = [each for each in rows if each.model != "other"]
        counted = row.requests - row.estimated
        has_tokens = row.estimated or row.input_tokens == counted * TOKENS.input_tokens
        return has_tokens and billed[key] - killed[key] <= counted <= billed[key]

    return sum(not is_right(key) for key in keys)
