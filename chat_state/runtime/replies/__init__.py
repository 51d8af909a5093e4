"""``thread.reply``: the same steps on every platform, around the calls of its ``Outlet``."""

from collections.abc import AsyncIterable
from functools import partial
from typing import NamedTuple

from django.core.exceptions import ImproperlyConfigured

from chat_state.exceptions import InvalidValue, OverBudget
from chat_state.log import logger
from chat_state.process.user_code import call_user
from chat_state.process.waiting import run_on_loop
from chat_state.runtime.effects import Effects
from chat_state.runtime.events.fields import check_text
from chat_state.runtime.outlet import PLATFORM_ERRORS, MakeOutlet, TranscriptOutlet
from chat_state.runtime.replies import chunks
from chat_state.runtime.replies.content import (
    Content,
    Draft,
    IteratorReply,
    LiveReply,
    Names,
    PlainText,
)
from chat_state.runtime.replies.context import ReplyContext
from chat_state.runtime.replies.outcomes import show_outcomes
from chat_state.runtime.replies.posting import Posting

_MAX_AUTHOR = 200


class ReplyRequest(NamedTuple):
    """The arguments of ``thread.reply``, and the outlet if the caller has chosen one."""

    content: Content
    buttons: Names
    labels: Names
    markdown: bool
    outlet: MakeOutlet | None = None
    author: str | None = None


class Replies:
    """Sends the replies of one ``Thread``."""

    def __init__(self, effects: Effects) -> None:
        self.context = ReplyContext(effects)

    def send(self, request: ReplyRequest) -> str:
        if isinstance(request.content, AsyncIterable):
            return str(call_user(self.asend, request))
        return self._send(request)

    async def asend(self, request: ReplyRequest) -> str:
        return await run_on_loop(self._send, request)

    def show_decision(self) -> None:
        """Replace a decided approval's buttons with its outcome, before the handler runs.

        The handler then need not reply. A platform's error is logged, and does not stop it.
        """
        try:
            if self.context.setup.outlets.by_prefix:
                show_outcomes(self.context)
        except (*PLATFORM_ERRORS, ImproperlyConfigured) as error:
            logger.warning("An approval keeps its buttons until the turn replies. %s", error)

    def tell_of_budget(self, error: OverBudget) -> None:
        """Tell the user that a budget is spent.

        This is a step of its own, so that a retry does not take it for one of the handler's
        replies.
        """
        if error.reply and self.context.setup.outlets.find(self.context.conversation):
            send = partial(self._send, ReplyRequest(error.reply, None, None, markdown=False))
            try:
                self.context.step("chat_state: over budget", send)
            except PLATFORM_ERRORS as failure:
                logger.warning("A user could not be told that a budget is spent. %s", failure)

    def _send(self, request: ReplyRequest) -> str:
        context, content = self.context, _content_of(request)
        outlet = context.outlet(request.outlet)
        posting = Posting(context, outlet, request.buttons, request.labels)
        show_outcomes(context, request.outlet)
        whole = posting.send(content)
        is_kept = whole.says_something or whole.buttons
        if (is_kept or whole.calls) and isinstance(outlet, TranscriptOutlet):
            chunks.put_in_transcript(context, posting.name, whole, request.content)
        elif is_kept:
            has_details = whole.parts or whole.author
            shown = chunks.shown(posting.name, whole._replace(buttons=())) if has_details else None
            context.effects.entries.append_reply(whole.text, request.content, shown)
        show_outcomes(context, request.outlet)  # An agent's stream may replace an approval.
        return whole.text


def _content_of(request: ReplyRequest) -> Draft | LiveReply:
    content = request.content
    if isinstance(content, str):
        is_markdown = bool(request.markdown) and not isinstance(content, PlainText)
        return Draft(content, is_markdown, author=_checked_author(request.author))
    if request.author is not None:
        raise InvalidValue("A reply with an author must be a string, and not a stream.")
    return (
        content
        if isinstance(content, LiveReply)
        else IteratorReply(content, bool(request.markdown))
    )


def _checked_author(author: object) -> str:
    name = "" if author is None else " ".join(check_text(author).split())
    if author is not None and not 0 < len(name) <= _MAX_AUTHOR:
        raise InvalidValue(f"author must be a name of 1 to {_MAX_AUTHOR} characters.")
    return name
