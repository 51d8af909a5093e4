"""``thread.once_stream``: a step that passes its items on as they come."""

from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from chat_state.exceptions import InvalidValue
from chat_state.process.user_code import call_user
from chat_state.process.waiting import run_on_loop
from chat_state.runtime import causes
from chat_state.runtime.effects import Effects
from chat_state.stores.codec import MAX_BYTES, decode, encode

_END = object()


class StreamStep:
    def __init__(self, effects: Effects, name: str, fn: Callable[[], Any]) -> None:
        self._effects, self._name, self._fn = effects, name, fn
        self._texts, self._size = list[str](), 0
        self._source: Any = None

    def read(self) -> Generator[Any, None, None]:
        if (recorded := self._effects.steps.begin_stream(self._name, self._fn)) is not None:
            yield from recorded
            return
        with self._ending_step_on_error():
            try:
                self._open()
                while (item := self._next()) is not _END:
                    yield self._keep(item)
            finally:
                self._close()
        self._record()

    async def aread(self) -> AsyncGenerator[Any, None]:
        recorded = await run_on_loop(self._effects.steps.begin_stream, self._name, self._fn)
        if recorded is not None:
            for item in recorded:
                yield item
            return
        with self._ending_step_on_error():
            try:
                await run_on_loop(self._open)
                while (item := await run_on_loop(self._next)) is not _END:
                    yield self._keep(item)
            finally:
                await run_on_loop(self._close)
        await run_on_loop(self._record)

    @contextmanager
    def _ending_step_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._effects.steps.end_stream(self._name, None)
            raise

    def _open(self) -> None:
        self._effects.spending.check()
        source = self._call(self._fn)
        if isinstance(source, str | bytes | dict) or not isinstance(
            source, Iterable | AsyncIterable
        ):
            raise InvalidValue(
                f"once_stream({self._name!r}, fn) needs fn to give an iterator, "
                f"not {type(source).__name__}."
            )
        self._source = aiter(source) if isinstance(source, AsyncIterable) else iter(source)

    def _next(self) -> Any:
        return self._call(
            next if isinstance(self._source, Iterator) else _anext, self._source, _END
        )

    def _close(self) -> None:
        """Close a generator, so that its ``finally`` runs at once and can record its usage."""
        if isinstance(self._source, Generator):
            self._call(self._source.close)
        elif isinstance(self._source, AsyncGenerator):
            self._call(_aclose, self._source)

    def _call(self, fn: Callable[..., Any], *args: Any) -> Any:
        try:
            with self._effects.log.inside(self._name):
                return call_user(fn, *args)
        except Exception as error:
            raise causes.error_to_raise(error, causes.cause_of(error))  # noqa: B904

    def _keep(self, item: object) -> Any:
        """Keep an item for the step's record, and return a copy of it, as a rerun would."""
        try:
            self._texts.append(text := encode(item))
        except InvalidValue as error:
            raise InvalidValue(
                f"An item of once_stream({self._name!r}) is no JSON. {error}"
            ) from None
        self._size += len(text.encode()) + 1
        if self._size > MAX_BYTES:
            raise InvalidValue(f"once_stream({self._name!r}) can keep at most 8 MiB.")
        return decode(text)

    def _record(self) -> None:
        self._effects.steps.end_stream(self._name, [*map(decode, self._texts)])


async def _anext(source: Any, default: object) -> Any:
    return await anext(source, default)


async def _aclose(source: AsyncGenerator[Any, None]) -> None:
    await source.aclose()
