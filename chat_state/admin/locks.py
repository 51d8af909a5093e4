"""Locks, and above them the leases that running turns hold."""

import math
from collections.abc import Iterable
from itertools import islice
from typing import Any

from django.contrib import admin
from django.http import HttpRequest, QueryDict
from django.utils.html import format_html
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from chat_state.admin import display
from chat_state.admin.keyed import KeyRow, KeysAdmin, own_keys
from chat_state.admin.operations import OperableAdmin, Operation
from chat_state.admin.search import DEPTH, Search
from chat_state.admin.turn_rows import TurnRow, find_turns, with_status
from chat_state.models import Lock
from chat_state.runtime.upkeep import operations as engine
from chat_state.stores.ids import digest

_LEASES_SHOWN = 100


def _id_of(row: KeyRow) -> str:
    return digest(type(row.store).__name__, row.listed.key_prefix, row.listed.key)


def _find_locks(request: HttpRequest, ids: list[str]) -> list[KeyRow]:
    """Find locks by going through all of them. A URL holds no lock's key, since logs keep URLs."""
    locks = own_keys(Search(request, QueryDict(), math.inf), "lock")
    return [*islice((row for row in locks if _id_of(row) in ids), len(ids))]


def _release_lease(row: TurnRow) -> bool:
    source, turn = row.source, row.record
    turns = source.storage.turns
    return engine.release(turns, turn.conversation, turn.id, turn.owner, source.setup)


def _held(key: str, owner: str) -> str:
    return format_html(gettext("{}, held by {}"), display.text(key), display.holder(owner))


RELEASE = Operation(
    name="release",
    label=_("Release"),
    permission="release_lock",
    warning=_("Its holder may still be at work, and someone else can then take the lock."),
    find=_find_locks,
    describe=lambda request, row: _held(row.listed.key, row.listed.owner),
    perform=lambda row: row.store.release_listed_lock(row.listed),
    id_of=_id_of,
    version=lambda row: digest(row.listed.owner, str(row.listed.acquired_at)),
)
RELEASE_LEASE = Operation(
    name="release_lease",
    label=_("Release"),
    permission="release_lock",
    warning=_(
        "The holder can write no more, and the turn runs again: on a worker, at the next "
        "resume, or with the conversation's next event."
    ),
    find=find_turns,
    describe=lambda request, row: _held(row.record.conversation.key, row.record.owner),
    perform=_release_lease,
    applies=lambda row: row.record.status == "running",
    version=lambda row: digest(row.record.owner),
)


@admin.register(Lock)
class LockAdmin(KeysAdmin, OperableAdmin):
    template = "locks"
    headings = (_("key"), _("holder"), _("age"), _("time left"), _("status"), "")
    operations = (RELEASE, RELEASE_LEASE)

    def rows(self, search: Search) -> Iterable[KeyRow]:
        return own_keys(search, "lock")

    def cells(self, request: HttpRequest, rows: list[Any]) -> Iterable[list[object]]:
        for row in rows:
            lock, now = row.listed, row.now
            yield [
                display.text(lock.key),
                *_times(lock.owner, lock.acquired_at, lock.expires_at or math.inf, now),
                self.links(request, row, request.get_full_path(), RELEASE),
            ]

    def context(self, search: Search, rows: list[Any]) -> dict[str, Any]:
        request = search.request
        # Only keys are searched. This permission shows no error, so it must find none.
        running = with_status(search, ["running"], in_errors=False)
        found = sorted(islice(running, DEPTH), key=lambda row: row.record.lease_until or 0)
        leases = [
            (
                display.conversation_link(self.admin_site, request, turn.conversation),
                display.text(turn.conversation.channel),
                *_times(turn.owner, turn.started_at, turn.lease_until or 0, row.now),
                self.links(request, row, request.get_full_path(), RELEASE_LEASE),
            )
            for row in found[:_LEASES_SHOWN]
            for turn in [row.record]
        ]
        more = {"leases": leases, "leases_cut": len(found) > _LEASES_SHOWN}
        return super().context(search, rows) | more


def _times(owner: str, since: float | None, until: float, now: float) -> list[object]:
    return [
        display.holder(owner),
        display.duration(now - since) if since else "-",
        display.time_left(until if until < math.inf else None, now),
        display.liveness(until, now),
    ]
