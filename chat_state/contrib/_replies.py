"""One reply on any platform. Each message is a step, so a rerun goes on where it stopped."""

from collections.abc import AsyncIterable, Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from io import StringIO
from itertools import count
from time import monotonic
from typing import Any, TypeAlias, cast

from chat_state import Thread
from chat_state.contrib._outlet import PLATFORM_ERRORS, Outlet, Part, show_outcome
from chat_state.contrib._splitting import split
from chat_state.contrib._turn import Replies
from chat_state.exceptions import InvalidValue, LeaseLost, ReplyRefused, RetryLater
from chat_state.process.callers import Caller, run_blocking, run_on_loop

Content: TypeAlias = str | Iterable[str] | AsyncIterable[str]
Whole: TypeAlias = dict[str, Any]
"""A reply's text and buttons, as JSON."""
Names: TypeAlias = Mapping[str, str] | None

# A model that never stops would else fill the chat for hours.
MAX_LENGTH = 100_000
# Past this, to wait for a rate limit would hold a worker that a retry does not.
_LONGEST_WAIT = 5.0
_END = object()


class Posting:
    """``markup`` shows the ``tokens`` with their ``labels``, in the platform's form."""

    def __init__(
        self, thread: Thread, outlet: Outlet, tokens: Names, labels: Names, markup: Any
    ) -> None:
        self._thread, self._replies, self._outlet = thread, Replies.of(thread), outlet
        self._name = self._replies.next_name()
        self._buttons = {
            "tokens": list((tokens or {}).values()),
            "labels": {choice: str(label) for choice, label in (labels or {}).items()},
            "markup": markup,
        }
        self._ids: list[Any] = []
        self._drafts: set[int] = set()
        """The messages that were posted before their text was certain."""
        self._shown: dict[int, Part] = {}
        """What each message says, where this attempt knows."""

    def send(self, content: Content) -> str:
        if isinstance(content, AsyncIterable):
            return str(run_blocking(lambda caller: caller.user(self.asend, content)))
        return run_blocking(partial(self._send, content))

    async def asend(self, content: Content) -> str:
        return await run_on_loop(self._replies.store, partial(self._send, content))

    async def _send(self, content: Content, caller: Caller) -> str:
        if not isinstance(content, Iterable | AsyncIterable):
            raise _not_text(content)
        await show_outcome(self._replies, self._outlet, caller)
        whole = await self._recorded(caller) or await self._record(caller, content)
        await self._complete(caller, whole)
        if whole["text"].strip():
            await caller.store(self._replies.append_posted, content, whole["text"])
        return str(whole["text"])

    # Once a reply has been begun in full, that text and those buttons stand for every attempt.

    async def _recorded(self, caller: Caller) -> Whole | None:
        for step in (f"{self._name} text", self._step_of(0)):
            if self._replies.has_run(step):
                return cast("Whole | None", (await self._replies.step(caller, step))["whole"])
        return None

    async def _record(self, caller: Caller, content: Content) -> Whole:
        text = content if isinstance(content, str) else await self._stream(caller, content)
        _check_length(len(text))
        if self._buttons["tokens"] and not text.strip():
            raise InvalidValue("A reply with buttons needs some text.")
        whole = {"text": text, **self._buttons}
        parts = self._parts(text, whole["markup"])
        if isinstance(content, str) and parts and not self._replies.has_run(self._step_of(0)):
            await self._post(caller, parts[0], whole=whole)  # It saves a step of its own.
        else:
            await self._replies.step(caller, f"{self._name} text", lambda: {"whole": whole})
        return whole

    # Messages

    def _parts(self, text: str, markup: Any = None) -> list[Part]:
        parts = [*map(Part, split(text, self._outlet.limit, self._outlet.width))]
        return parts and [*parts[:-1], parts[-1]._replace(buttons=markup)]

    async def _complete(self, caller: Caller, whole: Whole) -> None:
        parts = self._parts(whole["text"], whole["markup"])
        for number, part in enumerate(parts):
            if number == len(self._ids):
                await self._post(caller, part)
            step = f"{self._name} edit {number}"
            if self._shown.get(number) != part:
                await self._paced(caller, step, partial(self._outlet.edit, self._ids[number], part))
            elif number in self._drafts:
                await self._replies.step(caller, step)
        for number in count(len(parts)):  # An earlier attempt's stream may have been longer.
            if not self._replies.has_run(self._step_of(number)):
                break
            id_ = (await self._replies.step(caller, self._step_of(number)))["id"]
            await self._paced(caller, f"{self._name} delete {number}", partial(self._delete, id_))
        if whole["tokens"]:
            last = {"id": self._ids[len(parts) - 1], "text": parts[-1].text}
            posted = last | {"labels": whole["labels"]}
            await caller.store(self._replies.note_posted, whole["tokens"], posted)

    async def _post(
        self, caller: Caller, part: Part, *, whole: Whole | None = None, is_draft: bool = False
    ) -> None:
        step = self._step_of(number := len(self._ids))

        def post() -> dict[str, Any]:
            # An earlier attempt may have posted it, and then died or lost the answer.
            if self._thread.attempt > 1 and (found := self._outlet.find(step)):
                return {"id": found, "whole": whole, "is_draft": True}
            id_ = self._outlet.post(part, step)
            self._shown[number] = part
            return {"id": id_, "whole": whole, "is_draft": is_draft}

        record = await self._paced(caller, step, post)
        self._ids.append(record["id"])
        if record["is_draft"]:
            self._drafts.add(number)
        else:
            self._shown[number] = part

    def _delete(self, id_: Any) -> None:
        with suppress(ReplyRefused):  # It is gone already.
            self._outlet.delete(id_)

    def _step_of(self, number: int) -> str:
        return f"{self._name} post {number}"

    async def _paced(self, caller: Caller, name: str, call: Callable[[], Any]) -> Any:
        if self._replies.has_run(name):
            return await self._replies.step(caller, name)
        if (wait := self._replies.quiet_until - monotonic()) > _LONGEST_WAIT:
            raise RetryLater(wait)
        await caller.sleep(max(0, wait))
        result = await self._replies.step(caller, name, call)
        self._replies.quiet_until = monotonic() + self._outlet.pause
        return result

    # Streams

    async def _stream(self, caller: Caller, chunks: Iterable[str] | AsyncIterable[str]) -> str:
        text = StringIO()

        async def take(chunk: object) -> None:
            if not isinstance(chunk, str):
                raise _not_text(chunk)
            text.write(chunk)
            _check_length(text.tell())
            if self._thread.cancelled:
                raise LeaseLost(f"Turn {self._thread.turn_id} was stopped, so its stream ends.")
            if chunk.strip() and monotonic() >= self._replies.quiet_until:
                await self._show_so_far(caller, text.getvalue())

        if isinstance(chunks, AsyncIterable):
            async for chunk in chunks:
                await take(chunk)
        else:
            iterator = iter(chunks)
            while (next_ := await caller.user(next, iterator, _END)) is not _END:
                await take(next_)
        return text.getvalue()

    async def _show_so_far(self, caller: Caller, text: str) -> None:
        """At most one call. If that fails the stream goes on: the end will show all of it."""
        parts = self._parts(text)
        number = next((n for n, part in enumerate(parts) if self._shown.get(n) != part), None)
        if number is None:
            return
        pause, is_new = self._outlet.pause, number == len(self._ids)
        try:
            if is_new:
                await self._post(caller, parts[number], is_draft=True)
            if self._shown.get(number) != parts[number]:
                await caller.user(self._outlet.edit, self._ids[number], parts[number])
                self._shown[number] = parts[number]
        except RetryLater as limited:
            pause = max(pause, limited.seconds)
        except PLATFORM_ERRORS:
            if number == len(self._ids):  # To post again blindly could show it twice.
                raise
        self._replies.quiet_until = monotonic() + pause


def _check_length(length: int) -> None:
    if length > MAX_LENGTH:
        raise InvalidValue(f"A reply may have at most {MAX_LENGTH:,} characters.")


def _not_text(value: object) -> InvalidValue:
    return InvalidValue(f"A reply is a string or a stream of strings, not {type(value).__name__}.")
