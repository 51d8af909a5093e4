"""``thread.show``: takes each part to the reply that is being written, or else to the next one.

A ``once`` step keeps the parts that were shown inside it, and a rerun that skips it shows them.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from chat_state.exceptions import InvalidValue
from chat_state.runtime.effects.log import Record, StepLog
from chat_state.runtime.parts import ReplyPart, fields_of, key_of, read_part

Show = Callable[[ReplyPart], object]


class Showing:
    def __init__(self, log: StepLog) -> None:
        self._log, self._mutex = log, threading.RLock()
        self._open: list[Show] = []
        self._in_step: dict[str, dict[object, ReplyPart]] = {}
        self._with_reply: set[str] = set()
        """The steps that have made a reply, which took the parts that were pending before them."""
        self.pending: list[ReplyPart] = []
        """The parts that wait for the next reply."""

    def add(self, part: ReplyPart) -> None:
        if not isinstance(part, ReplyPart):
            raise InvalidValue(
                f"show takes a Card, a Source, a ToolCall or Reasoning, not {type(part).__name__}."
            )
        with self._mutex:
            self._open[-1](part) if self._open else self.pending.append(part)
            for name in self._log.within:
                self._in_step.setdefault(name, {})[key_of(part) or object()] = part

    @contextmanager
    def into(self, show: Show, *, stays_open: bool) -> Iterator[None]:
        """Wrap a reply, and pass the pending parts to its ``show``.

        With ``stays_open``, as for a stream, it also gets the parts that are added in the block.
        """
        with self._mutex:
            pending, self.pending = self.pending, []
            for part in pending:
                show(part)
            self._open += [show] * stays_open
        try:
            yield
        finally:
            with self._mutex:
                self._open = [each for each in self._open if each != show]
                self._note_reply()

    def _note_reply(self) -> None:
        """Note that the enclosing steps have replied, and drop the parts kept for them.

        A rerun that skips those steps skips the reply too, so it must not show the parts again.
        """
        for name in self._log.within:
            self._in_step.pop(name, None)
            self._with_reply.add(name)

    def fields_for(self, step: str) -> Record:
        """Return the fields for a finished step's record: its parts, and whether it replied."""
        parts = self._in_step.pop(step, None)
        shown = {"shown": [*map(fields_of, parts.values())]} if parts else {}
        return shown | ({"has_replied": True} if step in self._with_reply else {})

    def repeat(self, record: Record) -> None:
        """Show again the parts in the record of a step that this rerun skips."""
        if record.get("has_replied"):
            with self._mutex:
                self.pending = []
                self._note_reply()
        for stored in record.get("shown", ()):
            self.add(read_part(stored))
