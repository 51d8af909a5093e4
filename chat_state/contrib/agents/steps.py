"""A run's model requests and tool calls, each of which is made once.

A step's record is a dict. Its ``result`` is JSON, its ``usage`` is what it asked of a model, and
its ``fields`` are those of a ``Result``. A framework's module may add more.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import count
from typing import Any, TypeVar

from chat_state import Thread
from chat_state.contrib.agents.dialect import Dialect, as_text, clip
from chat_state.contrib.agents.errors import CannotReplay
from chat_state.contrib.agents.reply import Usage
from chat_state.exceptions import InvalidValue
from chat_state.process.waiting import detach, run_on_loop
from chat_state.runtime.effects.entries import AGENT_NOTE, HAS_SUMMARY, has_summary, is_removed
from chat_state.stores.codec import MAX_BYTES, dump, encode

T = TypeVar("T")
Record = dict[str, Any]
_VERSION = "record_version"
_ROOM_IN_APPROVAL = MAX_BYTES * 7 // 8
_SHORT_RESULT = 4000


def tool_key(number: int, call_id: str) -> str:
    """Return the key of the step for a call that response ``number`` of the run asked for."""
    return f"tool {number} {call_id}"


def _is_tool(key: str) -> bool:
    """Whether a step's key is that of a tool call.

    The key of a step of an agent inside a tool starts with that tool call's key and a slash.
    """
    return key.rpartition(" / ")[2].startswith("tool ")


def check_not_removed(stored: object) -> None:
    """Raise ``CannotReplay`` if an edit or a deletion has removed this step, or these steps."""
    if is_removed(stored):
        raise CannotReplay(
            "This run cannot go on. Its steps were removed, as they may quote a message that was "
            "edited or deleted. Discard the turn."
        )


class RunSteps:
    """Makes and replays one run's steps. ``carried`` has the steps of the run's earlier turns."""

    def __init__(
        self, thread: Thread, name: str, dialect: Dialect, carried: Mapping[str, Any]
    ) -> None:
        self._effects, self._name, self._dialect = thread.effects, name, dialect
        self.carried, self._stored = carried, dict(carried)
        self._tasks: set[asyncio.Task[Any]] = set()
        self.may_quote = False
        """Whether steps from now on may copy words of the conversation, as a summary does.

        An edit or a deletion there removes such steps from an approval, and from a failed turn.
        """

    @property
    def note(self) -> Record:
        """The fields by which an edit or a deletion finds a step, or an approval, to remove."""
        return {AGENT_NOTE: {HAS_SUMMARY: True}} if self.may_quote else {}

    async def find(self, key: str) -> Record | None:
        """Return a step's record, or None if the step has not been made."""
        is_made = key in self._stored or self._effects.steps.has_run(f"{self._name}: {key}")
        return await self.keep(key, {}) if is_made else None

    async def recall_requests(self, key: str) -> None:
        """Load the requests of the agent behind a call, to count them. Its run is not replayed."""
        for number in count(1):
            if not await self.find(f"{key} / model {number}"):
                return

    async def keep(self, key: str, record: Record, messages: Sequence[Any] = ()) -> Record:
        """Store a finished record as a step, as for a request, which runs outside its step.

        ``messages`` are those that the record has, which may hold a summary.
        """
        self.may_quote |= any(map(self._dialect.has_summary, messages))
        return await self.make(key, lambda: asyncio.sleep(0, record), has_effect=False)

    async def make(
        self, key: str, work: Callable[[], Awaitable[Record]], *, has_effect: bool = True
    ) -> Record:
        """Run ``work`` as a step unless that step has been made, and return the step's record."""

        async def keepable() -> Record:
            record = await work() | {_VERSION: 3} | self.note
            try:
                encode(record)
            except InvalidValue as error:
                return {_VERSION: 3, "not_kept": str(error)}
            return record

        if key not in self._stored:
            run, name = self._effects.steps.run, f"{self._name}: {key}"
            self._stored[key] = await run_on_loop(
                run, name, keepable, is_own=False, has_effect=has_effect
            )
        return self._read(key)

    def forget(self, key: str) -> None:
        """Leave a step of the present turn out of what an approval carries."""
        if key not in self.carried:
            self._stored.pop(key, None)

    # Parts of a run that the framework itself never repeats, such as the nodes of a graph

    def inside(self, key: str) -> AbstractContextManager[None]:
        """Return a block in which the user's writes to the thread belong to the part ``key``."""
        return self._effects.log.inside(f"{self._name}: {key}")

    def summary_of(self, key: str) -> Record:
        """Return the JSON that ``skip`` needs for a part. Call this once the part has ended."""
        return self._effects.steps.summary_of(f"{self._name}: {key}")

    def skip(self, summary: Record) -> None:
        """In a rerun, keep the timers, entries and cards of a part that does not run again."""
        self._effects.steps.skip(summary)

    def _read(self, key: str) -> Record:
        check_not_removed(stored := self._stored[key])
        self.may_quote |= has_summary(stored)
        if isinstance(stored, dict) and _VERSION in stored:
            return stored
        return self._dialect.tool_record_of_0_2(stored) if _is_tool(key) else {"result": stored}

    def shortened(self, record: Record) -> Record:
        """Return a tool's record as short plain text, or the same object if it is that already."""
        result = record.get("result")
        named = self._dialect.with_file_names(result)
        if named == result and len(as_text(result)) <= _SHORT_RESULT and "files" not in record:
            return record
        return {_VERSION: 3, "result": clip(as_text(named), _SHORT_RESULT)}

    def to_carry(self) -> dict[str, Any]:
        """Return the steps to store in an approval, with large results shortened to fit.

        They are sorted, since tools end in any order, and a rerun must ask with the same data.
        """
        stored = dict(sorted(self._stored.items()))
        sizes = {key: len(dump(value).encode()) for key, value in stored.items()}
        excess = sum(sizes.values()) - _ROOM_IN_APPROVAL
        for key in sorted(sizes, key=lambda key: -sizes[key]):
            if excess > 0 and _is_tool(key):
                stored[key], excess = self.shortened(self._read(key)), excess - sizes[key]
        return stored

    def usage(self) -> Usage:
        own = (self._read(key) for key in self._stored if key not in self.carried)
        return Usage(*map(sum, zip(*(r["usage"] for r in own if "usage" in r), strict=True)))

    # A framework cancels a call when another fails. It could then have had its effect, unrecorded.

    async def shielded(self, work: Coroutine[Any, Any, T]) -> T:
        """Await ``work`` in a task of its own, which goes on if the caller is cancelled."""
        self._tasks.add(task := detach(work))
        task.add_done_callback(self._tasks.discard)
        return await asyncio.shield(task)

    @property
    def are_running(self) -> bool:
        return not all(task.done() for task in self._tasks)

    async def wait(self) -> None:
        while running := [task for task in self._tasks if not task.done()]:
            await asyncio.wait(running)

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()
