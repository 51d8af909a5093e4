"""Shows a stream on a platform: by a working indicator, a preview, or edited messages."""

import math
from contextlib import suppress
from itertools import count
from time import monotonic

from django.utils.translation import gettext as _

from chat_state.exceptions import ChatStateError, PlatformUnavailable, ReplyRefused, RetryLater
from chat_state.process.user_code import call_user
from chat_state.process.waiting import sleep_unless_cancelled
from chat_state.runtime.outlet import MAX_LABEL, CallKind, Part, calling_platform
from chat_state.runtime.replies.content import Draft
from chat_state.runtime.replies.messages import PostedMessages, or_as_plain_text
from chat_state.runtime.replies.streaming import Display
from chat_state.runtime.retry import is_final

# The seconds after which an indicator or a preview is renewed. The shortest-lived indicator,
# Telegram's, lasts five.
_RENEW_AFTER = 4.0
# The pause between drafts on an outlet with no rate limit, where each edit still holds up the
# stream.
_LEAST_PAUSE = 0.01
# The longest wait for a 429 within the turn. A longer one becomes a retry, which holds no worker.
_LONGEST_WAIT = 5.0


class Drafts(Display):
    """Shows a stream's draft on a platform, one call at a time.

    If a call fails, the stream goes on, and the whole reply is shown at its end.
    """

    def __init__(self, messages: PostedMessages) -> None:
        self._messages, self._context, self._outlet = messages, messages.context, messages.outlet
        self._sign: str | None = None
        """The tool that the working indicator was last shown for."""
        self._has_preview = self._outlet.has("preview")
        self._limited_until = 0.0
        """The end of a wait that the platform has named."""

    def show(self, draft: Draft) -> None:
        tool = next((each.name[:MAX_LABEL] for each in draft.calls if each.state == "running"), "")
        can_show = self._has_preview or self._outlet.has("edit")
        try:
            parts = self._messages.parts(draft) if can_show else []
            is_blank = not (parts or self._messages.is_posted(0))
            if not (is_blank and self._show_sign(tool)) and can_show:
                self._show_parts(_with_note(parts, tool))
        except RetryLater as limited:
            pause = 1 if limited.seconds is None else limited.seconds
            self.quiet_until = self.due_at = self._limited_until = monotonic() + pause

    def _show_sign(self, tool: str) -> bool:
        if self._sign != tool or self.due_at <= monotonic():
            with suppress(PlatformUnavailable, RetryLater):
                try:
                    if not call_user(self._outlet.show_working, tool):
                        return False
                except ReplyRefused:
                    return False
            self._sign, self.due_at = tool, monotonic() + _RENEW_AFTER
        return True

    def _show_parts(self, parts: list[Part]) -> None:
        messages, self.due_at = self._messages, math.inf
        numbers = (number for number in count() if number not in messages.gone)
        behind = [
            (n, p) for p, n in zip(parts, numbers, strict=False) if messages.shown.get(n) != p
        ]
        if not behind:
            return
        number, part = behind[0]
        call: CallKind = "edit" if messages.is_posted(number) else "post"
        if (
            call == "post"
            and self._has_preview
            and (len(behind) == 1 or not self._outlet.has("edit"))
        ):
            call, part = "preview", parts[-1]
        limits = self._outlet.rate_limits(call)
        if not (wait := self._context.wait_needed(self._outlet, call, is_draft=True)):
            self._make(call, number, part)
            self._context.pace.count_from_now(limits)
        # After a call it waits a little longer than it must, so that other streams come first.
        self.quiet_until = monotonic() + (wait or max([_LEAST_PAUSE, *limits.values()]) * 1.1)
        is_previewed = call == "preview" and self._has_preview and not wait
        self.due_at = monotonic() + _RENEW_AFTER * is_previewed

    def _make(self, call: CallKind, number: int, part: Part) -> None:
        if call == "post":  # Its error ends the drafts: to post again could show it twice.
            with calling_platform(self._outlet):
                self._messages.post(number, part, is_draft=True)
            return
        with suppress(PlatformUnavailable):
            if call == "edit":
                id_ = self._messages.id_of(number)
                call_user(self._messages.edit, number, id_, part)
                return
            try:
                call_user(or_as_plain_text, self._outlet.preview, part)
            except ReplyRefused:  # As by an older server.
                self._has_preview = False

    def finish(self, whole: Draft) -> None:
        if not whole.text.strip():
            self._end_sign()
        if (wait := self._limited_until - monotonic()) > _LONGEST_WAIT:
            with calling_platform(self._outlet):
                raise RetryLater(wait)
        sleep_unless_cancelled(max(wait, 0))

    def abandon(self, draft: Draft, error: BaseException) -> None:
        """Remove the working indicator and notes after an error.

        If no rerun can follow, as after a guardrail, delete the draft's messages too.
        """
        messages = self._messages
        with suppress(ChatStateError):
            self._end_sign()
            for number, part in [*messages.shown.items()]:
                if number in messages.gone or not (is_final(error) or part.note):
                    continue
                id_ = messages.id_of(number)
                if is_final(error) or not part.spans:
                    call_user(messages.delete, number, id_)
                else:
                    call_user(messages.edit, number, id_, part._replace(note=""))

    def _end_sign(self) -> None:
        if self._sign is not None and not self._messages.is_posted(0):
            with suppress(ChatStateError):
                call_user(self._outlet.stop_working)


def _with_note(parts: list[Part], tool: str) -> list[Part]:
    *full, last = parts or [Part((), note=_("Working…"))]
    return [*full, last._replace(note=_("Running %s…") % tool) if tool else last]
