"""How fast expired transcript entries go, and how much memory that takes."""

import resource
import tempfile
from collections.abc import Iterator
from pathlib import Path
from time import monotonic

from benchmarks import servers
from benchmarks.timing import table
from benchmarks.workloads import TEXT, new_store
from chat_state.fields import new_id
from chat_state.stores import DatabaseStore, StateStore
from chat_state.stores.backend import Add
from chat_state.stores.kinds import ENTRY
from chat_state.stores.records import Entry, Scope
from tests.support import backends
from tests.support.processes import Children


def sweep(store: StateStore, count: int) -> list[str]:
    store.now()
    before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, monotonic()
    assert store.cleanup_expired(kinds=("transcripts",)) == {"transcripts": count}
    rate = count / (monotonic() - started)
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return [f"{round(rate, -2):,.0f}", f"{grown / 1024:.1f}"]


def measure(children: Children, backend: str) -> Iterator[str]:
    for count in (100_000, 1_000_000):
        store = new_store(backend)
        scope = Scope.of(store.key_prefix, "bot")
        if isinstance(store, DatabaseStore):
            servers.fill_entries(
                store.using, store.key_prefix, scope, count, created_at="n", expires_at="n"
            )
        else:
            entry = Entry(scope.conversation("c"), "u", scope.user_ref("u"), "user", "web", TEXT)
            rows = (ENTRY.row(entry._replace(id=new_id())) for _ in range(count))
            servers.put_many(store, (Add(ENTRY, row, {"expires_at": 0.0}) for row in rows))
        yield from children.fork(lambda: sweep(store, count)).result()  # noqa: B023


def run() -> None:
    with tempfile.TemporaryDirectory() as folder, Children(Path(folder)) as children:
        table(
            "Sweeping expired transcript entries: rows a second, and MiB of growth in peak memory",
            ["Store", "100,000: rate", "Memory", "1,000,000: rate", "Memory"],
            ([backend, *measure(children, backend)] for backend in backends.DURABLE),
        )
