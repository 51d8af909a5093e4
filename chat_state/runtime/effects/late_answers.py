"""Shows a retried turn the answers of earlier turns that had failed too, and were retried first.

With no fault it would have seen them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import chain, takewhile

from chat_state.stores.records import Entry, Turn


def with_late_answers(
    turn: Turn,
    seen: Iterator[Entry],
    recent: Iterator[Entry],
    run_of: Callable[[Entry], str | None],
) -> Iterator[Entry]:
    """Yield the ``seen`` entries, which ``turn`` had at its first start, and the late answers.

    A late answer is in ``recent``, and is of a turn that has an entry in ``seen``. It is put after
    that turn's other entries. All entries come newest first. ``run_of`` names an entry's agent run,
    by which a click's turn belongs to the turn that asked.
    """
    for newest in seen:
        if newest.turn_id != turn.id:
            break
        yield newest
    else:
        return
    late, first_turns = defaultdict(list), dict[str, str]()
    for entry in reversed([*takewhile(lambda e: e.created_at > newest.created_at, recent)]):
        if entry.conversation.id == turn.conversation.id and entry.turn_id not in ("", turn.id):
            first_turn = first_turns.setdefault(run_of(entry) or entry.turn_id, entry.turn_id)
            late[first_turn].append(entry)
    for entry in chain([newest], seen):
        yield from reversed(late.pop(entry.turn_id, ()))
        yield entry
