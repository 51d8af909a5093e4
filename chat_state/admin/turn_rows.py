"""Finding turns, and what the pages say of one."""

from collections.abc import Iterable, Iterator
from itertools import chain
from operator import attrgetter

from django.http import HttpRequest
from django.utils.html import format_html
from django.utils.translation import gettext

from chat_state.admin import display
from chat_state.admin.search import Row, Search, find, merged, without_repeats
from chat_state.runtime.engine.suspects import GROUPS
from chat_state.stores.codec import Unreadable
from chat_state.stores.kinds import TURN
from chat_state.stores.records import AWAITS_SUBSCRIPTION, Turn

TurnRow = Row[Turn]


def find_turns(request: HttpRequest, ids: list[str]) -> list[TurnRow]:
    return [*filter(is_listed, find(request, TURN, ids))]


def is_listed(row: TurnRow) -> bool:
    return row.record.status != "backup" and not row.record.is_expired(row.now)


def with_status(
    search: Search, statuses: Iterable[str], *, in_errors: bool = True
) -> Iterator[TurnRow]:
    """The turns that a search asks for, one status after another, the longest queued first.

    Words are looked for in keys and errors. A whole conversation's key is also looked up.
    """

    def keep(row: TurnRow) -> bool:
        error = row.record.error if in_errors else ""
        return is_listed(row) and search.matches(row.record.conversation.key, error)

    own = search.in_conversation(search["conversation"] or search.term, TURN, keep)
    own.sort(key=lambda row: row.record.queued_at)

    def of(status: str) -> Iterable[TurnRow]:
        searched = [] if search["conversation"] else search.sources
        groups = ((source.store, (source.scope.id, status)) for source in searched)
        scans = (search.scan(store, TURN["status"], group, keep) for store, group in groups)
        named = (row for row in own if row.record.status == status)
        return without_repeats(named, merged(scans, attrgetter("queued_at")))

    return chain.from_iterable(map(of, statuses))


def payloads_of(rows: list[TurnRow]) -> dict[str, str]:
    """The turns' payloads, by id. A turn that has ended meanwhile has an empty one."""
    found = dict.fromkeys((row.record.id for row in rows), "")
    for source in {row.source for row in rows}:
        found |= source.storage.turns.payloads([r.record.id for r in rows if r.source == source])
    return found


def describe(request: HttpRequest, row: TurnRow) -> str:
    turn = row.record
    event = display.event(payloads_of([row])[turn.id])
    return format_html(
        "{}: {}", display.text(turn.conversation.key), display.with_note(event, note_on(turn))
    )


def is_put_off(row: TurnRow) -> bool:
    """Whether the turn waits for its next attempt, or for the rest of its burst."""
    return row.record.status == "waiting" and (row.record.ready_at or 0) > row.now


def is_stalled(row: TurnRow) -> bool:
    return row.record.has_lost_worker(row.now)


def status_of(row: TurnRow) -> str:
    """A badge, and under it when the turn failed or will run."""
    label, tone = {
        "waiting": (gettext("waiting"), ""),
        "running": (gettext("stalled"), "bad") if is_stalled(row) else (gettext("running"), "good"),
        "failed": (gettext("failed"), "bad"),
        "pending": (gettext("pending timer"), ""),
        "merged": (gettext("in a burst"), ""),
        AWAITS_SUBSCRIPTION: (gettext("follow-up"), ""),
    }[row.record.status]
    return display.with_note(display.badge(label, tone), _when(row))


def _when(row: TurnRow) -> str:
    turn = row.record
    left = (turn.ready_at or 0) - row.now
    if turn.status == "failed":
        return display.moment(turn.failed_at)
    if turn.status == "pending":
        form = gettext("fires in %s") if left > 0 else gettext("due for %s")
        return form % display.duration(abs(left))
    if turn.parked_from:
        return what_it_awaits(turn)
    if is_put_off(row):
        form = gettext("next attempt in %s") if turn.attempt else gettext("burst ends in %s")
        return form % display.duration(left)
    since = (turn.status == "running" and turn.started_at) or turn.queued_at
    return gettext("for %s") % display.duration(row.now - since)


def what_it_awaits(turn: Turn) -> str:
    """Says what a parked turn waits for."""
    scope = turn.conversation.in_scope
    if turn.wait_queue in map(scope.suspects_queue, range(GROUPS)):
        return gettext("waits for other turns that have lost two workers")
    if not turn.awaits_outage:
        return gettext("waits for its tenant's cap")
    if turn.service:
        return gettext("waits for an outage of %s") % turn.service
    return gettext("waits for an outage")


def note_on(turn: Turn) -> str:
    """A note on a turn's burst and its last error, to stand under its event."""
    notes = [gettext("A burst of %d.") % turn.message_count] * bool(turn.merged)
    return display.text(" ".join([*notes, _exception(turn.error)]), 100)


def _exception(error: str) -> str:
    """The last exception, with the first line of its message."""
    if isinstance(error, Unreadable):
        return ""
    lines = error.rpartition("Traceback (most recent call last):")[2].splitlines()
    return next((line for line in lines if line[:1].strip()), "")
