"""What our platform modules need of a thread, beyond what handlers may use."""

from collections.abc import Callable, Collection
from typing import Any, cast

from chat_state.process.callers import Caller
from chat_state.runtime import tokens
from chat_state.runtime.handlers import decision_in
from chat_state.runtime.thread import Thread


class Inside:
    """One thread object's. Outside a turn, a step is only a call."""

    def __init__(self, thread: Thread) -> None:
        self.thread, self.store = thread, thread._store
        self.decision = decision_in(thread._subject)
        self.quiet_until = 0.0
        """When the platform's rate limit allows this thread's next call."""
        self._results: dict[str, Any] = {}

    @classmethod
    def of(cls, thread: Thread) -> "Inside":
        """The same object each time."""
        return cast(Inside, vars(thread).setdefault("_inside", cls(thread)))

    def next_name(self, series: str) -> str:
        """A name for the next call of a series, which is the same in each attempt."""
        return self.thread._log.next_id(series)

    def has_run(self, name: str) -> bool:
        """Whether this step has been completed, by any attempt."""
        return name in self._results or self.thread._once.has_run(name)

    async def step(self, caller: Caller, name: str, fn: Callable[[], Any] = lambda: None) -> Any:
        """As ``thread.once``, but it may be asked for again."""
        if self.thread.turn_id is None:
            return await caller.user(fn)
        if name not in self._results:
            self._results[name] = await self.thread._once.run(caller, name, fn, ..., False)
        return self._results[name]

    def append_posted(self, asked: object, text: str) -> None:
        """Add a reply to the transcript. ``asked`` is what the handler gave to be posted."""
        self.thread.transcript._append_posted(asked, text)

    def note_posted(self, shown: Collection[str], posted: Any) -> None:
        """Keep JSON with the action of these tokens, if they are all of one."""
        if len({tokens.action_id("", token) for token in shown}) == 1:
            self.thread._scheduler.note_posted(min(shown), posted)

    def posted(self) -> Any:
        """What ``note_posted`` has kept with the approval that this turn decides."""
        return self.decision and self.thread._scheduler.posted(self.decision)
