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
        """The steps that have made a reply, and so have taken what was pending before them."""
        self.pending: list[ReplyPart] = []
        """Those that wait for the next reply."""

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
        """Around a reply, which gets the pending parts. A stream ``stays_open`` for later ones."""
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
        """A rerun that skips the steps around a reply skips that reply too."""
        for name in self._log.within:
            self._in_step.pop(name, None)
            self._with_reply.add(name)

    def fields_for(self, step: str) -> Record:
        """For the record of a step that has ended."""
        parts = self._in_step.pop(step, None)
        shown = {"shown": [*map(fields_of, parts.values())]} if parts else {}
        return shown | ({"has_replied": True} if step in self._with_reply else {})

    def repeat(self, record: Record) -> None:
        """For a step that is skipped."""
        if record.get("has_replied"):
            with self._mutex:
                self.pending = []
                self._note_reply()
        for stored in record.get("shown", ()):
            self.add(read_part(stored))
