"""What ``stream`` gives its caller."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import cached_property

from chat_state.contrib.agents.draft_builder import Changed, DraftBuilder
from chat_state.contrib.agents.reply import Reply
from chat_state.exceptions import InvalidValue
from chat_state.process.user_code import call_user
from chat_state.runtime.parts import ReplyPart
from chat_state.runtime.replies.content import Draft, Listener, LiveReply


class Stream(LiveReply):
    """An agent's answer as it is written. Give it to ``thread.areply``, or iterate over it."""

    is_replayed = True

    def __init__(self, run: Callable[[DraftBuilder], Awaitable[Reply]]) -> None:
        self._run = run
        self._draft_builder = DraftBuilder()
        self._reply: Reply | None = None

    @property
    def reply(self) -> Reply:
        """The ``Reply``, as ``run`` returns it.

        It exists once the stream has ended, and its text is all that was shown.
        """
        if self._reply is None:
            raise InvalidValue("The stream has no reply until it has been read to its end.")
        return self._reply

    def __aiter__(self) -> "Stream":
        return self

    async def __anext__(self) -> str:
        return await anext(self._pieces)

    def write(self, listener: Listener) -> None:
        """Run the agent, and tell ``listener`` of each change.

        ``thread.areply`` reads a stream this way, and calls ``draft`` after each change.
        """
        call_user(self._write, listener.achanged)

    async def _write(self, changed: Changed) -> None:
        if self._draft_builder.changed:
            raise InvalidValue("A stream can be read only once.")
        self._draft_builder.changed = changed
        self._reply = await self._run(self._draft_builder)
        self.buttons = self._reply.buttons

    def draft(self) -> Draft:
        """Return the reply as far as it is written."""
        return self._draft_builder.draft()

    def show(self, part: ReplyPart) -> None:
        """Add a part, such as a card, to the reply. ``thread.show`` calls this."""
        self._draft_builder.show(part)

    @cached_property
    def _pieces(self) -> AsyncIterator[str]:
        return self._read()

    async def _read(self) -> AsyncIterator[str]:
        """Yield the new text after each change. The run's own task waits while the reader does."""
        has_changed, may_go_on, given = asyncio.Event(), asyncio.Event(), ""

        async def changed() -> None:
            may_go_on.clear()
            has_changed.set()
            await may_go_on.wait()

        run, has_ended = asyncio.create_task(self._write(changed)), False
        run.add_done_callback(lambda run: has_changed.set())
        try:
            while not has_ended:
                may_go_on.set()
                await has_changed.wait()
                has_changed.clear()
                if has_ended := run.done():
                    run.result()
                # What has been given cannot be taken back, so its replacement follows it.
                if not given.startswith(text := self.draft().text):
                    yield text.removeprefix(given) if text.startswith(given) else f"\n\n{text}"
                    given = text
        finally:
            run.cancel()
