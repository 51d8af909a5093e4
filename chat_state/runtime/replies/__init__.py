"""``thread.reply``: the same steps on every platform, around the calls of its ``Outlet``."""

from collections.abc import AsyncIterable
from functools import partial
from typing import NamedTuple

from django.core.exceptions import ImproperlyConfigured

from chat_state.log import logger
from chat_state.process.callers import Caller, run_blocking, run_on_loop
from chat_state.runtime.effects import Effects
from chat_state.runtime.outlet import PLATFORM_ERRORS, MakeOutlet
from chat_state.runtime.replies import chunks
from chat_state.runtime.replies.content import Chunks, Content, Draft, Names, PlainText, Source
from chat_state.runtime.replies.outcomes import show_outcomes
from chat_state.runtime.replies.posting import Posting
from chat_state.runtime.replies.shared import Shared


class Request(NamedTuple):
    """The arguments of ``thread.reply``, and the outlet if the caller has chosen one."""

    content: Content
    buttons: Names
    labels: Names
    markdown: bool
    outlet: MakeOutlet | None = None


class Replies:
    """Those of one thread."""

    def __init__(self, effects: Effects) -> None:
        self.shared = Shared(effects)

    def send(self, request: Request) -> str:
        if isinstance(request.content, AsyncIterable):
            return str(run_blocking(lambda caller: caller.user(self.asend, request)))
        return run_blocking(partial(self._send, request))

    async def asend(self, request: Request) -> str:
        return await run_on_loop(self.shared.setup.store, partial(self._send, request))

    async def show_decision(self, caller: Caller) -> None:
        """Before an approval's handler, which then need not reply. No refusal stops the handler."""
        try:
            if self.shared.setup.outlets.by_prefix:
                await show_outcomes(self.shared, caller)
        except (*PLATFORM_ERRORS, ImproperlyConfigured) as error:
            logger.warning("An approval keeps its buttons until the turn replies. %s", error)

    async def _send(self, request: Request, caller: Caller) -> str:
        shared, content = self.shared, _content_of(request)
        outlet = shared.outlet(request.outlet)
        posting = Posting(shared, outlet, request.buttons, request.labels)
        await show_outcomes(shared, caller, request.outlet)
        whole = await posting.send(caller, content)
        if whole.text.strip() and outlet.shows_transcript:
            await caller.store(
                chunks.put_in_transcript, shared, posting.name, whole, request.content
            )
        elif whole.text.strip():
            await caller.store(shared.effects.entries.append_reply, whole.text, request.content)
        await show_outcomes(shared, caller, request.outlet)  # An agent's stream may replace one.
        return whole.text


def _content_of(request: Request) -> Draft | Source:
    content = request.content
    if isinstance(content, str):
        return Draft(content, bool(request.markdown) and not isinstance(content, PlainText))
    return content if isinstance(content, Source) else Chunks(content, bool(request.markdown))
