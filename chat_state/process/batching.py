"""Sends the calls that the greenlets of one event loop make as batches, with no timer."""

import asyncio
from collections.abc import Callable, Sequence
from contextvars import Context
from copy import copy
from functools import partial
from typing import Any, Generic, TypeVar

from chat_state.exceptions import StoreUnavailable
from chat_state.process.transactions import transactions_around_loop
from chat_state.process.waiting import GreenletEvent, detach, in_greenlet, run_on_loop

Request = TypeVar("Request")
Answer = TypeVar("Answer")


def may_batch() -> bool:
    """Whether this call may join a batch. A transaction or a test case keeps its own connection."""
    return in_greenlet() and not transactions_around_loop()


class _Call(GreenletEvent, Generic[Request, Answer]):
    __slots__ = ("answer", "request")
    request: Request
    answer: Answer | Exception


class Batcher(Generic[Request, Answer]):
    """Gathers greenlets' requests into batches.

    Each loop has one batch under way. The calls that are made meanwhile form the next.
    """

    def __init__(
        self, send: Callable[[list[Request]], Sequence[Answer | Exception]], most: int
    ) -> None:
        """``send`` runs in a greenlet, and gives an answer or an error for each request.

        If it raises, all of that batch's calls do.
        """
        self._send, self._most = send, most
        self._queues: dict[asyncio.AbstractEventLoop, list[_Call[Request, Answer]]] = {}

    def call(self, request: Request) -> Answer:
        """Send the request in a batch, and return its answer.

        Call this in a greenlet. A cancellation does not take the request back.
        """
        call: _Call[Request, Answer] = _Call()
        loop = asyncio.get_running_loop()
        call.request = request
        if loop not in self._queues:
            self._queues[loop] = []
            self._start(loop)
        self._queues[loop].append(call)
        call.wait()
        if isinstance(call.answer, Exception):
            raise call.answer
        return call.answer

    def _start(self, loop: asyncio.AbstractEventLoop) -> None:
        queue = self._queues[loop]
        sender = detach(run_on_loop(self._send_all, loop, queue), Context())
        sender.add_done_callback(partial(self._restart_if_calls_remain, loop, queue))

    def _restart_if_calls_remain(
        self, loop: asyncio.AbstractEventLoop, queue: list[_Call[Request, Answer]], sender: object
    ) -> None:
        """Start another sender if one has ended with calls still queued.

        A loop that closes cancels and awaits all its tasks, even one that has not begun.
        """
        if queue:
            self._start(loop)

    def _send_all(
        self, loop: asyncio.AbstractEventLoop, queue: list[_Call[Request, Answer]]
    ) -> None:
        size = self._most
        while queue:
            batch, queue[:size] = queue[:size], []
            try:
                answers, size = self._send([call.request for call in batch]), self._most
            except GeneratorExit:
                raise
            except BaseException as error:
                _answer(batch, [_copy_of(error) for _ in batch])
                if not isinstance(error, Exception):  # Such as Ctrl-C, which is for the loop.
                    if not queue:
                        del self._queues[loop]
                    raise
                # With a silent server, each further batch would cost those behind it a timeout.
                size = len(queue)
            else:
                _answer(batch, answers)
        del self._queues[loop]


def _answer(batch: list[_Call[Any, Answer]], answers: Sequence[Answer | Exception]) -> None:
    for call, answer in zip(batch, answers, strict=True):
        call.answer = answer
        call.set()


def _copy_of(error: BaseException) -> Exception:
    """Copy a batch's error for one caller, so that callers do not share a traceback."""
    own = copy(error) if isinstance(error, Exception) else StoreUnavailable("It was interrupted.")
    own.__cause__ = error
    return own
