"""The life of a turn, as pure functions: which runs next, and what each step makes of it."""

import traceback
from typing import NamedTuple

from chat_state.runtime.config import Rules
from chat_state.stores.ids import new_owner
from chat_state.stores.records import Change, Status, Turn, View

# Twice can be bad luck, such as two deploys. The third time, the turn itself is the suspect.
MAX_DEATHS = 3
_MAX_ERROR_LENGTH = 20_000


class Claim(NamedTuple):
    """A turn whose lease we hold, with the conversation as that commit left it."""

    turn: Turn
    view: View

    @classmethod
    def after(cls, view: View, writes: Change, turn: Turn) -> "Claim":
        return cls(turn, View(view.conversation, view.clock, view.read_at, writes.head, turn=turn))


def is_dead(turn: Turn, clock: float) -> bool:
    return turn.status == "running" and (turn.due_at or 0) <= clock


def next_turn(view: View, rules: Rules) -> Turn | None:
    """The turn that anyone may claim now. Only the front, unless turns may overlap."""
    for turn in (view.front, view.soonest if rules.mode == "parallel" else None):
        if turn and (turn.status != "running" or is_dead(turn, view.clock)):
            return turn
    return None


def queued(turn: Turn, view: View, status: Status = "waiting") -> Turn:
    """At the back of the queue, as new or after a failure."""
    now = view.now()
    return turn._replace(
        status=status,
        position=view.head.last + 1,
        due_at=None if status == "held" else now,
        queued_at=now,
        deaths=0,
        needs_operator=False,
        expires_at=None,
    )


def started(turn: Turn, view: View, lease: float) -> Turn:
    now = view.now()
    return turn._replace(
        status="running",
        owner=new_owner(),
        due_at=now + lease,
        started_at=now,
        attempt=turn.attempt + 1,
    )


def abandoned(turn: Turn, view: View) -> Turn:
    """With its lease ended at once, as if its worker had died."""
    return turn._replace(due_at=view.clock)


def released(turn: Turn, view: View) -> Turn:
    """Back in its place in the queue, with no death counted."""
    return turn._replace(status="waiting", owner="", due_at=view.clock)


def failed(
    turn: Turn, view: View, rules: Rules, error: BaseException, *, needs_operator: bool
) -> Turn:
    now, text = view.now(), "".join(traceback.format_exception(error))
    if len(text) > _MAX_ERROR_LENGTH:
        text = f"{text[: _MAX_ERROR_LENGTH // 2]}\n[...]\n{text[-_MAX_ERROR_LENGTH // 2 :]}"
    return turn._replace(
        status="failed",
        position=None,
        due_at=None,
        owner="",
        needs_operator=needs_operator,
        failed_at=now,
        expires_at=rules.failed_retention and now + rules.failed_retention,
        error=text.encode(errors="backslashreplace").decode(),
    )
