"""A day's usage and a budget's check, after a thousand requests and after a million."""

from collections.abc import Iterator
from datetime import UTC, datetime
from uuid import uuid4

from benchmarks.timing import blocking, interleave, table
from chat_state import Budget, Channel, StoreConfig
from chat_state.stores.chat.usage import DAY, Receipt, Spender
from chat_state.stores.ids import nonce
from chat_state.stores.records import UsageTotal
from tests.support import backends

MODEL, SIZES, REQUESTS_OF_A_USER = "openai:gpt-4o", (1000, 1_000_000), 200


def filled(backend: str, size: int) -> Channel:
    """Each user's requests are recorded in one write, which leaves the same totals."""
    budgets = [Budget(per="user", cost=2), Budget(per="channel", cost=10**5)]
    store = backends.make_store(backend, uuid4().hex)
    bot = Channel(uuid4().hex, store=StoreConfig(adapter=store, budgets=budgets))
    total = UsageTotal("", "", "user", store.now() // DAY * DAY, MODEL)._replace(
        requests=REQUESTS_OF_A_USER, input_tokens=9000, output_tokens=1000, nanodollars=32_500_000
    )
    for user in range(size // REQUESTS_OF_A_USER):
        by, receipt = Spender(bot.scope, user_id=str(user)), Receipt(nonce(40), 600)
        store.storage.usage.add(by, total, receipt, None, None)
    return bot


def row(backend: str, size: int) -> list[object]:
    bot, today = filled(backend, size), datetime.now(UTC)
    thread = bot.thread("c", user_id="0")
    calls = {
        "read": blocking(lambda _: bot.usage(since=today)),
        "check": blocking(lambda _: thread.check_budget(MODEL)),
        "record": blocking(lambda _: thread.record_usage(MODEL, input_tokens=1)),
    }
    return [backend, f"{size:,}", *interleave(calls, 5, 20).values()]


def rows() -> Iterator[list[object]]:
    return (row(backend, size) for backend in ("postgres", "redis") for size in SIZES)


def run() -> None:
    header = ["Store", "Requests", "A day's usage", "Two budgets", "Recording one"]
    table("Usage, in ms: median (p99)", header, rows())
