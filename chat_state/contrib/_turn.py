"""What a thread's replies share."""

from collections.abc import Callable, Collection
from typing import Any
from weakref import WeakKeyDictionary

from chat_state import Action, Thread
from chat_state.process.callers import Caller
from chat_state.stores.codec import from_stored
from chat_state.stores.records import Entry


class Replies:
    """The steps and the pace of one thread's replies. Outside a turn, a step is only a call."""

    def __init__(self, thread: Thread) -> None:
        self._effects, payload = thread.effects, thread.effects.payload
        self.store = thread.effects.context.setup.store
        self.decision: Action | None = None
        """The approval that this turn decides, if it does."""
        if payload and payload.decides_approval:
            self.decision = payload.subject
        self.quiet_until = 0.0
        """When the platform's rate limit allows this thread's next call."""
        self._results: dict[str, Any] = {}
        self._posted_entry: Entry | None = None

    @classmethod
    def of(cls, thread: Thread) -> "Replies":
        return _by_thread.get(thread) or _by_thread.setdefault(thread, cls(thread))

    def next_name(self) -> str:
        """A name for the next reply, which is the same in each attempt."""
        return self._effects.log.next_id("reply")

    def has_run(self, name: str) -> bool:
        return name in self._results or self._effects.steps.has_run(name)

    async def step(self, caller: Caller, name: str, fn: Callable[[], Any] = lambda: None) -> Any:
        """As ``thread.once``, but it may be asked for again."""
        if self._effects.log.lease is None:
            return await caller.user(fn)
        if name not in self._results:
            self._results[name] = await self._effects.steps.run(caller, name, fn, is_own=False)
        return self._results[name]

    def append_posted(self, asked: object, text: str) -> None:
        """Add a reply to the transcript, unless an agent's run has just done so, with its data."""
        last = self._effects.entries.last
        if not (last and last.data and last is not self._posted_entry) or (
            asked != from_stored(last.text)
        ):
            self._effects.entries.append(text, "assistant")
        self._posted_entry = last

    def note_posted(self, shown: Collection[str], posted: Any) -> None:
        """Keep JSON with the action of these tokens, if they are all of one."""
        if len(set(map(self._effects.actions.id_of, shown))) == 1:
            self._effects.actions.note_posted(min(shown), posted)

    def posted(self) -> list[Any]:
        """What ``note_posted`` has kept with the approval that this turn decides."""
        return self._effects.actions.posted(self.decision) if self.decision else []

    def replaced(self) -> list[Any]:
        """The same for the approvals that a newer one of this turn has replaced."""
        return [*filter(None, self._effects.replacements.posted)]


_by_thread: WeakKeyDictionary[Thread, Replies] = WeakKeyDictionary()
