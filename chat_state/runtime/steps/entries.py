"""Lets a rerun's transcript entries take the places of those from the earlier attempts."""

from collections.abc import Callable, Collection
from functools import cached_property, partial

from chat_state.runtime.steps.log import StepLog
from chat_state.stores.ids import digest
from chat_state.stores.records import Entry, EntryQuery, Fence
from chat_state.stores.storage import TranscriptStorage

Add = Callable[[Fence | None, Entry], None]


def first_entry_id(turn_id: str) -> str:
    """The step that appends a turn's own message, in whichever turn it is made."""
    return digest(turn_id, "", "entry", "0")


class TurnEntries:
    """One turn's entries, known by the order in which it appends them."""

    def __init__(self, log: StepLog, storage: TranscriptStorage, query: EntryQuery) -> None:
        """``query`` covers all of the user's conversations, as this turn sees them."""
        self._log, self._storage, self._query = log, storage, query
        self._withdrawn = {record["step"] for record in log.of_kind("withdrawal").values()}
        self._earlier = log.of_kind("entry").keys() - self._withdrawn
        self._added = 0
        log.on_success.append(self._withdraw_abandoned)

    @property
    def abandoned(self) -> set[str]:
        """The steps of earlier entries that this attempt has not appended again."""
        return self._earlier & self._log.unreached

    def append(self, entry: Entry, add: Add) -> None:
        """Call ``add``, unless an earlier attempt appended at this point."""
        step_id = self._log.next_id("entry")
        while step_id in self._withdrawn:
            step_id = digest(step_id, "again")
        if self._log.lease:
            entry = entry._replace(turn_id=self._log.turn_id, step_id=step_id)
        if step_id not in self._log.earlier:
            self._added += 1
            self._log.write(lambda fence: add(fence, entry), self._log.step(step_id, "entry"))
            return
        # An entry that is not found has been capped or erased since, and must not come back.
        if stored := self._stored.get(step_id):
            entry = entry._replace(position=stored.position, created_at=stored.created_at)
            if entry != stored:
                self._log.write(partial(self._storage.replace, entry=entry))
        self._log.unreached.discard(step_id)

    def skip_first(self) -> None:
        """The turn's claim has appended its message."""
        self._log.next_id("entry")
        self._added += 1

    def append_merged(
        self, entry: Entry, add: Add, turn_id: str, its_steps: Collection[str]
    ) -> None:
        """Append a message whose own turn was merged into this one, unless it has been."""
        step_id = first_entry_id(turn_id)
        if step_id not in its_steps and step_id not in self._log.earlier:
            entry = entry._replace(turn_id=self._log.turn_id, step_id=step_id)
            self._log.write(
                lambda fence: add(fence, entry), self._log.step(step_id, "merged entry")
            )

    @cached_property
    def _stored(self) -> dict[str, Entry]:
        """A turn sees no later entries, so its own are the newest."""
        if not self._earlier:
            return {}
        own = len(self._earlier) + self._added
        page = self._log.read(lambda: self._storage.page(self._query, None, own))
        return {entry.step_id: entry for entry in page}

    def _withdraw_abandoned(self) -> None:
        for step_id in self.abandoned:
            if stored := self._stored.get(step_id):
                # Recorded, since the turn can still die, and its next attempt may append here.
                step = self._log.step(digest(step_id, "withdrawal"), "withdrawal", step=step_id)
                self._log.write(partial(self._storage.remove, entry=stored), step)
