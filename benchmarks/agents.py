"""How an agent's time and memory grow with its run, and with its conversation.

The model is on loopback. It is sent the whole run in each request, so the plain framework's own
time grows faster than the run does.
"""

import asyncio
import os
import tracemalloc
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from statistics import median
from time import perf_counter
from typing import Any
from uuid import uuid4

import agents
import pydantic_ai

from benchmarks.timing import table
from benchmarks.workloads import new_store
from chat_state import Channel, Message, StoreConfig, Thread, TranscriptsConfig
from tests.support.models import MockModel, calls, says

FRAMEWORKS = ("pydantic_ai", "openai_agents")


async def look_up(order: int) -> str:
    return f"{order:0200}"


class Bot:
    agent: Any

    def __init__(self, framework: str, model: MockModel) -> None:
        self.model, self.options = model, dict[str, Any]()
        if framework == "pydantic_ai":
            self.agent = pydantic_ai.Agent("openai-responses:gpt-5.2", tools=[look_up])
            self.options = {"usage_limits": pydantic_ai.UsageLimits(request_limit=None)}
            self.plain = partial(self.agent.run, "Go", **self.options)
        else:
            self.agent = agents.Agent(
                "shop", model="gpt-5.2", tools=[agents.function_tool(look_up)]
            )
            self.options = {"max_turns": 1000}
            self.plain = partial(agents.Runner.run, self.agent, "Go", **self.options)
        store = StoreConfig(adapter=new_store("postgres"), transcripts=TranscriptsConfig())
        self.channel, self.loop = Channel(uuid4().hex, store=store), asyncio.new_event_loop()
        run = import_module(f"chat_state.contrib.{framework}").run

        @self.channel.on_message
        async def answer(thread: Thread, message: Message) -> None:
            await run(thread, self.agent, message, **self.options)

    def turn(self, count: int, conversation: str = "", *, is_plain: bool = False) -> None:
        self.model.script[:] = [*(calls("look_up", order=n) for n in range(count)), says("Done")]
        message = Message(
            id=uuid4().hex,
            conversation=conversation or uuid4().hex,
            text="Go",
            actor="U1",
            is_mention=True,
        )
        self.loop.run_until_complete(self.plain() if is_plain else self.channel.adispatch(message))


def seconds(work: Callable[[], None]) -> float:
    start = perf_counter()
    work()
    return perf_counter() - start


def peak_mib(work: Callable[[], None]) -> float:
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def long_runs(bot: Bot, name: str) -> Iterator[list[str]]:
    for count in (30, 300):
        ours, plain = partial(bot.turn, count), partial(bot.turn, count, is_plain=True)
        times = [f"{seconds(work):.2f}" for work in (ours, plain)]
        yield [name, str(count), *times, f"{peak_mib(ours):.1f}"]


def long_conversations(bot: Bot, name: str) -> Iterator[list[str]]:
    turn, done = partial(bot.turn, 1, "long"), 0
    for count in (100, 1000):
        times = [seconds(turn) for _ in range(count - done)]
        done = count
        yield [name, f"{count:,}", f"{median(times[-20:]) * 1000:.0f}", f"{peak_mib(turn):.1f}"]


def run() -> None:
    agents.set_tracing_disabled(True)
    with MockModel() as model:
        os.environ.update(model.environment)
        model.requests = deque(maxlen=0)
        bots = {name: Bot(name, model) for name in FRAMEWORKS}
        for bot in bots.values():
            bot.turn(1)
            bot.turn(1, is_plain=True)
        rows = [row for name, bot in bots.items() for row in long_runs(bot, name)]
        table("One run", ["Framework", "Calls", "Seconds", "Plain framework", "Peak MiB"], rows)
        rows = [row for name, bot in bots.items() for row in long_conversations(bot, name)]
        table("A turn with one call", ["Framework", "After turns", "ms", "Peak MiB"], rows)
