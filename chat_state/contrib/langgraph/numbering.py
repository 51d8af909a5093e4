"""Numbers the interrupts, subgraphs and ``@task``s of each tool call apart from other calls'.

LangGraph numbers them within a node, in the order in which they come, and matches answers and
results by number. That order changes when calls run side by side, or when a rerun skips one. A call
would then get another's approval. Here a call's numbers start at a hash of what it is.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from hashlib import sha256
from itertools import count
from typing import Any

from langgraph.types import _interrupt_id

_SCRATCHPAD = "__pregel_scratchpad"
_COUNTERS = ("interrupt_counter", "subgraph_counter", "call_counter")  # The last is for ``@task``.


class _Numbers:
    """The counters of one execution of a node's own code, or of a tool call."""

    def __init__(self, first: int = 0) -> None:
        self.first = first
        self._counters = defaultdict[str, Iterator[int]](partial(count, first))

    def take(self, series: str) -> int:
        return next(self._counters[series])


_numbers: ContextVar[_Numbers] = ContextVar("chat_state_numbers")


class _Answers:
    """Stands in for a node's list of resume values. It finds each by its interrupt's id."""

    def __init__(self, namespace: str, by_id: Mapping[str, Any]) -> None:
        self._id_of, self._by_id = partial(_interrupt_id, namespace), by_id

    def __len__(self) -> int:
        """Return the running code's first number with no answer. LangGraph makes the id of that."""
        return next(n for n in count(_numbers.get().first) if self._id_of(n) not in self._by_id)

    def __getitem__(self, index: int | slice) -> Any:
        # LangGraph takes a slice to store the answers, which the approvals have already.
        return [] if isinstance(index, slice) else self._by_id[self._id_of(index)]


@contextmanager
def _counting_from(first: int) -> Iterator[None]:
    outer = _numbers.set(_Numbers(first))
    try:
        yield
    finally:
        _numbers.reset(outer)


def in_node(config: Any, answers: Mapping[str, Any]) -> AbstractContextManager[None]:
    """Give a node's config our counters, and these answers. Return the block to run it in."""
    configurable = config["configurable"]
    configurable[_SCRATCHPAD] = replace(
        configurable[_SCRATCHPAD],
        resume=_Answers(configurable["checkpoint_ns"], answers),
        **{series: partial(_take, series) for series in _COUNTERS},
    )
    return _counting_from(0)


def in_call(call: Mapping[str, Any]) -> AbstractContextManager[None]:
    """Return the block to run a tool call in.

    The call's id is not used: a node that makes the call itself makes a new one after a click.
    """
    what = repr((call["name"], call["args"]))
    which = f"{what} {_take(what)}"
    return _counting_from(int(sha256(which.encode()).hexdigest()[:12], 16))


def start_node_again(config: Any) -> bool:
    """Count from the start, as a node's retry policy runs it again. False if it is not ours."""
    answers = getattr(config["configurable"].get(_SCRATCHPAD), "resume", None)
    if is_ours := isinstance(answers, _Answers):
        _numbers.set(_Numbers())
    return is_ours


def _take(series: str) -> int:
    return _numbers.get().take(series)
