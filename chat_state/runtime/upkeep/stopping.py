"""What the transcript keeps of a turn that is stopped or discarded."""

from contextlib import suppress
from itertools import takewhile
from time import monotonic

from chat_state.exceptions import LeaseLost
from chat_state.process.waiting import sleep
from chat_state.runtime import events
from chat_state.runtime.effects.base import Context
from chat_state.runtime.effects.entries import IS_STOPPED, REPLY_VIEW, Entries, reply_view_in
from chat_state.runtime.effects.lease import Lease, tell_holder
from chat_state.runtime.effects.log import StepLog
from chat_state.runtime.engine import dependents, transitions
from chat_state.runtime.replies import chunks
from chat_state.runtime.setup import Setup
from chat_state.runtime.transcripts import public
from chat_state.stores.chat.turns import TurnStorage
from chat_state.stores.records import Change, Snapshot, Turn

# If this process dies meanwhile, the turn runs again after so long, as if nobody had stopped it.
_LEASE = 10.0
# How long to wait for a stream's first chunk, which may be on its way, and for its last, if it has
# had any.
_FIRST_CHUNK_WAIT, _LAST_CHUNK_WAIT = 0.25, 3.0
# A turn's arrival is dated by an estimate of the store's clock.
_CLOCK_ERROR = 5.0


def give_up(turns: TurnStorage, snapshot: Snapshot, ended: list[Turn]) -> Change:
    """The change that removes these turns, and marks their messages as not to be acted on."""
    writes = dependents.finish(turns, snapshot, *ended)
    begun = [turn for turn in ended if turn.attempt or turn.merged]
    ids = {id_ for turn in begun for id_ in (turn.id, *turn.merged.split())}
    arrivals = (turn.arrival for turn in writes.removed if turn.id in ids)
    marks = (
        [turns.mark_given_up_write(snapshot.conversation, ids, min(arrivals) - _CLOCK_ERROR)]
        if ids
        else []
    )
    return writes._replace(other_writes=marks)


def keep_what_was_shown(setup: Setup, begun: list[Turn]) -> None:
    """Before a web chat's turns are stopped, put what their streams have shown in the transcript.

    Their leases are taken first, so that nothing more is shown, and an erasure still wins.
    """
    taken = [_take(setup, turn) for turn in begun]
    was_running = any(turn.status == "running" for turn in begun) and setup.store.can_renew()
    deadline = monotonic() + _LAST_CHUNK_WAIT * was_running
    if any(taken):
        sleep(_FIRST_CHUNK_WAIT)
    for turn in filter(None, taken):
        with suppress(LeaseLost):
            while not _keep(setup, turn, is_last_try=monotonic() > deadline):
                sleep(0.1)


def _take(setup: Setup, turn: Turn) -> Turn | None:
    taken = setup.turns.transact(turn.conversation, _take_lease, turn.id)
    tell_holder(taken.owner.removesuffix(chunks.STOPPING) if taken else "")
    return taken


def _take_lease(snapshot: Snapshot) -> tuple[Turn | None, Change | None]:
    if (turn := snapshot.turn) is None or turn.position is None:
        return None, None
    owner = turn.owner.removesuffix(chunks.STOPPING) + chunks.STOPPING
    writes = transitions.take_lease(snapshot, turn, transitions.LeaseTerms(owner, _LEASE))
    return writes.saved[0], writes


def _keep(setup: Setup, turn: Turn, *, is_last_try: bool) -> bool:
    """Write the turn's unfinished drafts into the transcript, marked as stopped.

    Returns False, with nothing written, while a stream has yet to write its last chunk.
    """
    contents = (lease := Lease(setup, turn)).contents()
    speaker = events.for_listing(contents.payload).speaker
    entries = Entries(Context(setup, turn.conversation, speaker, StepLog(lease)))
    found = setup.turns.chunks(turn.id)
    stored = chunks.StoredDraft(turn.id, turn.attempt).read_on(found)
    newest = entries.newest_first(50, across_conversations=False, everyone=False)
    recent = takewhile(lambda entry: entry.created_at >= turn.arrival, newest)
    own = [public(entry) for entry in recent if entry.turn_id == turn.id]
    whole = {view["id"] for entry in own if (view := reply_view_in(entry.data))}
    if turn.is_requeued:
        drafts = chunks.calls_shown(turn, found)
    elif stored.drafts.keys() - whole - {*stored.stopped} and not is_last_try:
        return False
    else:
        drafts = {name: each.before_question() for name, each in stored.drafts.items()}
    begun = {name: each for name, each in drafts.items() if each.says_something or each.calls}
    cut = {name: each for name, each in begun.items() if name not in whole}
    for name, draft in cut.items():
        shown = chunks.shown(name, draft, **{IS_STOPPED: True})
        entries.append_lasting(name, "assistant", {REPLY_VIEW: shown}, draft.text)
    if not (cut or whole):
        entries.mark_stopped()
    return True
