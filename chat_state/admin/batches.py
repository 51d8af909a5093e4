"""A retry or discard of many failed turns, which goes on after its request has been answered."""

from collections import Counter
from concurrent.futures import wait
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from django.db.models import Q
from django.utils.translation import gettext

from chat_state.admin import where
from chat_state.exceptions import ChatStateError
from chat_state.models import Turn
from chat_state.process.testing import in_isolated_test
from chat_state.process.threads import helper_pool
from chat_state.runtime.engine import recovery
from chat_state.runtime.upkeep import failed
from chat_state.stores import StateStore
from chat_state.stores.ids import nonce

MAX_TURNS = 100_000
"""Their ids are one stored value."""
# A small batch is over by then, and the next page can show how it ended.
_PATIENCE = 0.25
_KEPT_FOR = 7 * 86400
_IDS_AT_ONCE = 900
_RECENT, _MOST_RECENT = "chat_state:batches", 100


def _store() -> StateStore:
    return where.store_of("chat_state")


class Batch(NamedTuple):
    """It is kept in the database, so that any process can say how it is going."""

    operation: str
    ids: list[str]
    started_at: float

    @classmethod
    def find(cls, key: str) -> "Batch | None":
        stored = (
            _store().get(f"chat_state:batch:{key}") if key.isalnum() and len(key) < 99 else None
        )
        return stored and cls(*stored)

    @classmethod
    def recent(cls) -> list[tuple[str, str, float]]:
        """The key, operation and time of each that is still kept, oldest first."""
        since = (store := _store()).now() - _KEPT_FOR
        return [each for each in store.list_range(_RECENT) if each[2] > since]

    @classmethod
    def start(cls, operation: str, rows: list[tuple[str, str, str]]) -> tuple[str, "Batch"]:
        """``rows`` has each turn's scope, key prefix and id. It returns a key for ``find`` too."""
        if operation != "discard" and not all(map(where.channel_of, {row[0] for row in rows})):
            raise ChatStateError(
                gettext("A turn's channel is no longer in this project. Filter by channel.")
            )
        key, batch = nonce(), cls(operation, [row[2] for row in rows], _store().now())
        _store().set(f"chat_state:batch:{key}", list(batch), _KEPT_FOR)
        listed = [key, operation, batch.started_at]
        _store().list_append(_RECENT, listed, max_len=_MOST_RECENT, ttl=_KEPT_FOR)
        work = [
            partial(_work, operation, scope, prefix, [row[2] for row in its_own])
            for (scope, prefix), its_own in groupby(sorted(rows), lambda row: row[:2])
        ]
        if in_isolated_test():
            for each in work:
                each()
        else:
            wait([helper_pool.start(each) for each in work], _PATIENCE)
        return key, batch

    def progress(self) -> Counter[str]:
        """How many turns are at each ``failed.Progress``."""
        turns, counts = Turn.objects.using(where.database()), Counter[str]()
        since: Any = Q(failed_at__gt=self.started_at)
        discarded = self._discarded_later()
        ids, counts["discarded"] = [id_ for id_ in self.ids if id_ not in discarded], len(discarded)
        for start in range(0, len(ids), _IDS_AT_ONCE):
            rows = turns.filter(pk__in=ids[start : start + _IDS_AT_ONCE])
            found = Counter(rows.values_list("status", "failures", since))
            for (status, failures, is_new), count in found.items():
                counts[failed.progress(status, failures, has_failed_since=is_new)] += count
        return +(counts + Counter(ended=len(self.ids) - counts.total()))

    def _discarded_later(self) -> set[str]:
        keys = (key for key, op, at in self.recent() if op == "discard" and at > self.started_at)
        return {id_ for later in filter(None, map(self.find, keys)) for id_ in later.ids} & {
            *self.ids
        }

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


def _work(operation: str, scope: str, prefix: str, ids: list[str]) -> None:
    turns = where.turns_of(prefix)
    if operation == "discard":
        changed = failed.remove(turns, turns.find(ids))
    else:
        changed = failed.requeue(turns, turns.find(ids), fresh=operation == "retry_fresh")
    if channel := where.channel_of(scope):
        recovery.proceed_all(channel.setup, conversations=list(changed))
