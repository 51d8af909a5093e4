"""A retry or discard of many failed turns, which goes on after its request has been answered."""

from collections import Counter, defaultdict
from concurrent.futures import wait
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from django.utils.translation import gettext

from chat_state.admin.sources import Source, Sources, database_store, databases
from chat_state.exceptions import ChatStateError
from chat_state.process.testing import in_isolated_test
from chat_state.process.threads import helper_pool
from chat_state.runtime.engine import recovery
from chat_state.runtime.upkeep import failed
from chat_state.stores import StateStore
from chat_state.stores.backend import BATCH, Get
from chat_state.stores.ids import nonce
from chat_state.stores.kinds import TURN

MAX_TURNS = 100_000
"""The most turns in a batch, since their ids are one stored value."""
# A small batch is over by then, and the next page can show how it ended.
_PATIENCE = 0.25
_KEPT_FOR = 7 * 86400
_RECENT, _MOST_RECENT = "chat_state:operations", 100


def _store() -> StateStore:
    return database_store(databases()[0], "chat_state")


class Batch(NamedTuple):
    """One bulk retry or discard.

    It is kept in the database, so any process can report its progress.
    """

    key: str
    operation: str
    ids: dict[str, list[str]]
    """The ids of the batch's turns, by scope."""
    started_at: dict[str, float]
    """When the batch started, by scope, since each store has its own clock."""

    @classmethod
    def find(cls, key: str) -> "Batch | None":
        stored = (
            _store().get(f"chat_state:operation:{key}") if key.isalnum() and len(key) < 99 else None
        )
        return stored and cls(*stored)

    @classmethod
    def recent(cls) -> list[tuple[str, str, float]]:
        """The key, operation and time of each batch that is still kept, oldest first."""
        since = (store := _store()).now() - _KEPT_FOR
        return [each for each in store.list_range(_RECENT) if each[2] > since]

    @classmethod
    def start(cls, operation: str, turns: list[tuple[Source, str]]) -> "Batch":
        """Store a batch and start its work in the background.

        ``turns`` has each one's source and id.
        """
        by_source = defaultdict[Source, list[str]](list)
        for source, id_ in turns:
            by_source[source].append(id_)
        if operation != "discard" and not all(source.channel for source in by_source):
            raise ChatStateError(
                gettext("A turn's channel is no longer in this project. Filter by channel.")
            )
        ids = {source.scope.id: own for source, own in by_source.items()}
        clocks = {source.scope.id: source.store.now() for source in by_source}
        batch = cls(key := nonce(), operation, ids, clocks)
        _store().set(f"chat_state:operation:{key}", list(batch), _KEPT_FOR)
        listed = [key, operation, _store().now()]
        _store().list_append(_RECENT, listed, max_len=_MOST_RECENT, ttl=_KEPT_FOR)
        work = [partial(_work, operation, *each) for each in by_source.items()]
        if in_isolated_test():
            for each in work:
                each()
        else:
            wait([helper_pool.start(each) for each in work], _PATIENCE)
        return batch

    def progress(self, sources: Sources) -> Counter[str]:
        """How many turns are at each ``failed.Progress``."""
        if sources.outages and self.ids.keys() - {source.scope.id for source in sources}:
            raise sources.outages[0]
        discarded = self._discarded_later()
        counts = Counter(discarded=len(discarded))
        for source in sources:
            ids = [id_ for id_ in self.ids.get(source.scope.id, ()) if id_ not in discarded]
            for at in range(0, len(ids), BATCH):
                query = Get(TURN, ids[at : at + BATCH], ("status", "failures", "failed_at"))
                for status, failures, failed_at, *_ in source.storage.backend.find(query):
                    is_new = (failed_at or 0) > self.started_at[source.scope.id]
                    counts[failed.progress(status, failures, has_failed_since=is_new)] += 1
        return +(counts + Counter(ended=sum(map(len, self.ids.values())) - counts.total()))

    def _discarded_later(self) -> set[str]:
        newer = takewhile(lambda each: each[0] != self.key, reversed(self.recent()))
        later = filter(None, (self.find(key) for key, op, _ in newer if op == "discard"))
        theirs = {id_ for batch in later for ids in batch.ids.values() for id_ in ids}
        return theirs & {id_ for ids in self.ids.values() for id_ in ids}

    def report(self, progress: Counter[str]) -> list[tuple[str, int]]:
        is_retry = self.operation != "discard"
        words = {
            "ended": gettext("finished, stopped or erased") if is_retry else gettext("discarded"),
            "discarded": gettext("discarded later"),
            "failed again": gettext("failed again"),
            "put off": gettext("raised again, and waiting for another attempt"),
            "under way": gettext("queued or running"),
            "untouched": gettext("not reached yet"),
        }
        return [(label, progress[name]) for name, label in words.items() if progress[name]]


def _work(operation: str, source: Source, ids: list[str]) -> None:
    turns = source.storage.turns
    if operation == "discard":
        changed = failed.remove(turns, turns.find(ids))
    else:
        changed = failed.requeue(turns, turns.find(ids), fresh=operation == "retry_fresh")
    if source.setup:
        recovery.proceed_all(source.setup, conversations=list(changed))
