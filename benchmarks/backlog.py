"""What a backlog costs: another tenant's wait, and the store's load while turns wait in a line."""

import asyncio
import logging
import time
from collections.abc import Iterator
from typing import Any
from uuid import uuid4

from django.test import override_settings

from benchmarks import servers
from benchmarks.timing import table
from chat_state import Channel, Message, StoreConfig
from chat_state.exceptions import RetryLater
from chat_state.runtime import registry
from chat_state.runtime.delivery.wakes import wakes
from chat_state.runtime.engine.admission import Admission, UserCallable
from chat_state.runtime.upkeep.watcher import watcher
from chat_state.testing.helpers import wait_until
from tests.support import backends

WATCHED_FOR, CAP = 10, 10


class Backlog:
    """One tenant's turns, as another process has stored them."""

    def __init__(self, size: int, cause: str) -> None:
        cap = CAP if cause == "its cap" else None
        store = backends.make_store("postgres", uuid4().hex)
        config: StoreConfig[Any] = StoreConfig(adapter=store, max_running_per_tenant=cap)
        self.bot = Channel(uuid4().hex, delivery="background", store=config)
        self.started: dict[str, float] = {}
        self._cause, self._is_over = cause, False
        self.bot.on_message(self._answer)
        for number in range(size):
            self.store("busy", str(number))
        watcher.start()

    def store(self, tenant: str, key: str) -> None:
        admission = Admission(self.bot.setup, Message(id=key, conversation=key, is_mention=True))
        admission.answers[UserCallable.TENANT] = tenant
        admission.admit()

    async def _answer(self, thread: Any, message: Message) -> None:
        self.started[message.id] = time.monotonic()
        if self._cause == "an outage":
            raise RetryLater
        await asyncio.sleep(2)
        while self._cause == "its cap" and not self._is_over:  # noqa: ASYNC110
            await asyncio.sleep(1)

    def end(self) -> None:
        self._is_over = True
        del registry.channels[self.bot.name]
        wait_until(lambda: not wakes.load, 120)


def another_tenants_wait(size: int) -> str:
    with override_settings(CHAT_STATE_MAX_TURNS=100):
        backlog = Backlog(size, "")
        wait_until(lambda: len(backlog.started) >= 150)
        stored_at = time.monotonic()
        backlog.store("other", "other")
        wait_until(lambda: "other" in backlog.started, 600)
        backlog.end()
    return f"{backlog.started['other'] - stored_at:.1f}"


def statements_a_second(size: int, cause: str) -> str:
    backlog = Backlog(size, cause)
    turns, scopes = backlog.bot.setup.turns, [backlog.bot.scope]
    wait_until(lambda: time.sleep(0.5) or not turns.due(scopes, 1), 600)  # type: ignore[func-returns-value]
    wait_until(lambda: wakes.load <= CAP, 600)  # Until the first attempts have ended.

    with servers.counted(backlog.bot.store) as sent:
        time.sleep(WATCHED_FOR)
    backlog.end()
    return f"{len(sent) / WATCHED_FOR:.0f}"


def rows() -> Iterator[list[object]]:
    sizes = (1000, 10_000)
    yield ["Seconds until another tenant's turn starts", *map(another_tenants_wait, sizes)]
    for cause in ("its cap", "an outage"):
        figures = (statements_a_second(size, cause) for size in sizes)
        yield [f"Statements a second, while they wait for {cause}", *figures]


def run() -> None:
    logging.getLogger("chat_state").setLevel(logging.ERROR)
    table("One tenant's backlog, on PostgreSQL", ["Waiting turns", "1,000", "10,000"], rows())
