"""Numbers the interrupts, subgraphs and tasks of each tool call apart from those of other calls.

LangGraph numbers them within a node, in the order in which they come. That order changes when calls
run side by side, or when a rerun skips one, and a call would then get another's approval.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from hashlib import sha256
from itertools import count
from typing import Any

from langgraph.pregel import _retry

_KEY = "__pregel_scratchpad"
running_call: ContextVar[str] = ContextVar("chat_state_call", default="")
"""The key of the tool call that is running, or "" in a node's own code."""


class Answers(Sequence[Any]):
    """The values that resume the running call's interrupts, within one task."""

    def __init__(self, by_call: Mapping[str, list[Any]]) -> None:
        self._by_call = by_call
        self._interrupts = defaultdict[str, "count[int]"](count)
        self.asking: set[str] = set()
        """The keys of the calls that have reached an interrupt with no answer."""

    def install(self, configurable: dict[str, Any]) -> None:
        """Replace LangGraph's own answers and counters in a task's config."""
        configurable[_KEY] = replace(
            configurable[_KEY],
            resume=self,
            interrupt_counter=self._next_interrupt,
            subgraph_counter=_counter_for_each_call(),
            call_counter=_counter_for_each_call(),
        )

    def start_again(self) -> None:
        """Count the interrupts from the first, as the node is run again by its retry policy."""
        self._interrupts.clear()
        self.asking.clear()

    def __len__(self) -> int:
        return len(self._by_call.get(running_call.get(), ()))

    def __getitem__(self, index: Any) -> Any:
        return self._by_call.get(running_call.get(), [])[index]

    def _next_interrupt(self) -> int:
        number = next(self._interrupts[running_call.get()])
        if number >= len(self):
            self.asking.add(running_call.get())
        return number


def _counter_for_each_call() -> Callable[[], int]:
    """Return a counter that starts at 0 for a node's own code, and at a key's hash for a call."""
    counts = defaultdict[str, "count[int]"](count)

    def next_number() -> int:
        call = running_call.get()
        first = int(sha256(call.encode()).hexdigest()[:12], 16) if call else 0
        return first + next(counts[call])

    return next_number


_their_reset = _retry._reset_interrupt_counter


def _reset(config: Any) -> Any:
    answers = getattr(config["configurable"].get(_KEY), "resume", None)
    if not isinstance(answers, Answers):
        return _their_reset(config)
    answers.start_again()
    return config


_retry._reset_interrupt_counter = _reset
