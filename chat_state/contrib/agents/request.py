"""One request to a model: its budget is checked before it, and its usage is recorded after it."""

import asyncio
import re
from collections.abc import Callable, Sequence
from functools import partial
from types import TracebackType
from typing import Any, Self

from pydantic_core import to_jsonable_python

from chat_state import Thread
from chat_state.exceptions import LeaseLost
from chat_state.process.waiting import detach, run_on_loop
from chat_state.runtime.effects.spending import Tokens
from chat_state.runtime.retry import name_service

_CHARACTERS_IN_A_TOKEN = 4
# A file costs far less than its base64 would as text.
_SIZE_OF_A_FILE, _BASE64 = 5000, re.compile(r"(data:[^,]*,)?[\w+/-]*=*", re.ASCII)


class Request:
    """Checks the budget before one model request, and records its usage afterwards.

    Use it with ``async with``. Call ``heard`` for each piece of a stream, and then ``used``.
    """

    def __init__(
        self,
        thread: Thread,
        models: Sequence[str],
        sent: object,
        on_begin: Callable[[], None] | None = None,
        on_response: Callable[[], None] | None = None,
    ) -> None:
        self._spending, self._models, self._sent = thread.effects.spending, models, sent
        self._on_begin, self._on_response = on_begin, on_response
        self._model, self._heard = models[0], 0
        self._tokens: Tokens | None = None

    def heard(self, text: str) -> None:
        """Count more text that the model has written, to estimate usage if none is reported."""
        self._heard += len(text)

    def set_output(self, text: str) -> None:
        """Like ``heard``, but ``text`` is all that the model has written so far."""
        self._heard = len(text)

    def used(self, tokens: Tokens, model: str | None = None) -> None:
        """Note the tokens that the provider has billed.

        ``model`` says which one answered, if several could.
        """
        self._model = model or self._model
        self._tokens = tokens if any(tokens) else None

    async def begin(self) -> None:
        """Check the budget. Raises ``OverBudget`` if the request must not be made."""

        def check() -> None:
            self._spending.check(*self._models)
            if self._on_begin:
                self._on_begin()

        await run_on_loop(check)

    async def end(self, error: BaseException | None = None) -> None:
        """Record the request's usage, even if the turn has been cancelled."""
        if error is not None:
            name_service(error, self._models[0])
        if self._tokens or error is None or self._heard or _was_under_way(error):
            tokens, is_estimate = self._tokens or self._estimate(), self._tokens is None
            record = partial(self._spending.record, self._model, tokens, is_estimate=is_estimate)
            await asyncio.shield(detach(run_on_loop(record)))
        if error is None and self._on_response:
            self._on_response()

    def _estimate(self) -> Tokens:
        sent = to_jsonable_python(self._sent, bytes_mode="base64", fallback=lambda value: "")
        return Tokens(*(-(-size // _CHARACTERS_IN_A_TOKEN) for size in (_size(sent), self._heard)))

    async def __aenter__(self) -> Self:
        await self.begin()
        return self

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if not isinstance(error, GeneratorExit):
            await self.end(error)


def _was_under_way(error: BaseException) -> bool:
    """Whether we have hung up on a provider that may have gone on, and billed."""
    return (
        isinstance(error, asyncio.CancelledError | LeaseLost) or "Timeout" in type(error).__name__
    )


def _size(value: Any) -> int:
    if isinstance(value, str):
        return min(len(value), _SIZE_OF_A_FILE) if _BASE64.fullmatch(value) else len(value)
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return sum(map(_size, inner))
