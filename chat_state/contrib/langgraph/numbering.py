"""Numbers the interrupts, subgraphs and ``@task``s of each tool call apart from other calls'.

LangGraph numbers them within a node, in the order in which they come, and matches answers and
results by number. That order changes when calls run side by side, or when a rerun skips one. A call
would then get another's approval. Here a call's numbers start at a hash of what it is.
"""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from hashlib import sha256
from itertools import count
from typing import Any

from langgraph.types import _interrupt_id

from chat_state.contrib.langgraph.variables import setting

_SCRATCHPAD = "__pregel_scratchpad"
_INTERRUPTS = "interrupt_counter"
_COUNTERS = (_INTERRUPTS, "subgraph_counter", "call_counter")  # The last is for ``@task``.


@dataclass
class _Numbers:
    """The counters of one execution of a node's own code, or of a tool call."""

    first_interrupt: int = 0
    first_child: int = 0
    """The number of its first subgraph, and of its first ``@task``."""
    is_tool_node: bool = False
    calls: Counter[str] = field(default_factory=Counter)
    """How often it has made each tool call, by the call's name and arguments."""
    _counts: dict[str, Iterator[int]] = field(default_factory=dict)

    def take(self, counter: str) -> int:
        first = self.first_interrupt if counter == _INTERRUPTS else self.first_child
        return next(self._counts.setdefault(counter, count(first)))


_numbers: ContextVar[_Numbers] = ContextVar("chat_state_numbers")


class _Answers:
    """Stands in for a node's list of resume values. It finds each by its interrupt's id."""

    def __init__(self, namespace: str, by_id: Mapping[str, Any], of_node: _Numbers) -> None:
        self._id_of, self._by_id, self._of_node = partial(_interrupt_id, namespace), by_id, of_node

    def __len__(self) -> int:
        """Return the running code's first number that has no answer.

        ``interrupt`` returns an answer if its number is lower. If not, it makes its id from this.
        """
        first = _numbers.get(self._of_node).first_interrupt
        return next(n for n in count(first) if self._id_of(n) not in self._by_id)

    def __getitem__(self, index: int | slice) -> Any:
        # LangGraph takes a slice to store the answers, which the approvals have already.
        return [] if isinstance(index, slice) else self._by_id[self._id_of(index)]


def in_node(
    config: Any, answers: Mapping[str, Any], *, is_tool_node: bool = False
) -> AbstractContextManager[None]:
    """Give a node's config our counters, and these answers. Return the block to run it in."""
    configurable, own = config["configurable"], _Numbers(is_tool_node=is_tool_node)

    def take(counter: str) -> int:
        return _numbers.get(own).take(counter)  # A thread of the user's may lack the context.

    configurable[_SCRATCHPAD] = replace(
        configurable[_SCRATCHPAD],
        resume=_Answers(configurable["checkpoint_ns"], answers, own),
        **{counter: partial(take, counter) for counter in _COUNTERS},
    )
    return setting(_numbers, own)


def in_call(call: Mapping[str, Any]) -> AbstractContextManager[None]:
    """Return the block to run a tool call in.

    The call's id is not used: a node that makes the call itself makes a new one after a click.
    """
    outer, text = _numbers.get(), json.dumps([call["name"], call["args"]], default=repr)
    # A subagent with ``checkpointer=True`` remembers its earlier calls by having their number.
    keeps_numbers = outer.is_tool_node and not outer.calls
    outer.calls[text] += 1
    first = _hash(f"{outer.first_interrupt} {text} {outer.calls[text]}")
    return setting(_numbers, _Numbers(first, 0 if keeps_numbers else first))


def is_ours(config: Any) -> bool:
    """Whether a node's config has been through ``in_node``."""
    return isinstance(getattr(config["configurable"].get(_SCRATCHPAD), "resume", None), _Answers)


def start_node_again() -> None:
    """Prepare for a retry policy's next try. It keeps its answers, and gets new subgraphs."""
    last = _numbers.get()
    _numbers.set(_Numbers(0, _hash(f"after {last.first_child}"), last.is_tool_node))


def _hash(text: str) -> int:
    return int(sha256(text.encode()).hexdigest()[:12], 16)
