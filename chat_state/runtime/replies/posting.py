"""Sends one reply. Once it is complete, every later attempt reuses its text and its buttons."""

from functools import partial

from chat_state.exceptions import InvalidValue
from chat_state.runtime.events.fields import check_text
from chat_state.runtime.outlet import Outlet, Part, TranscriptOutlet
from chat_state.runtime.parts import ReplyPart
from chat_state.runtime.replies import outcomes
from chat_state.runtime.replies.chunks import ChunkWriter
from chat_state.runtime.replies.content import (
    Draft,
    Listener,
    LiveReply,
    Names,
    buttons_of,
    check_length,
)
from chat_state.runtime.replies.context import ReplyContext
from chat_state.runtime.replies.drafts import Drafts
from chat_state.runtime.replies.messages import PostedMessages
from chat_state.runtime.replies.part_list import PartList
from chat_state.runtime.replies.streaming import Streaming
from chat_state.stores.ids import nonce


class Posting:
    def __init__(self, context: ReplyContext, outlet: Outlet, tokens: Names, labels: Names) -> None:
        self._context, self._outlet, self._labels = context, outlet, labels
        self._buttons = buttons_of(tokens, labels)
        self.name = context.effects.log.next_id("reply") if context.effects.log.lease else nonce()
        self._messages = PostedMessages(context, outlet, self.name)
        self._streaming: Streaming | None = None

    def send(self, content: Draft | LiveReply) -> Draft:
        showing = self._context.effects.showing
        if isinstance(content, LiveReply):
            with showing.into(partial(self._show, content), stays_open=True):
                whole = self._write(content)
        else:
            shown = PartList()
            with showing.into(partial(shown.add, at=len(content.text)), stays_open=False):
                content = content._replace(parts=shown.placed)
                whole = self._recorded() or self._record(content, posts=True)
        parts = self._parts(whole)
        last_id = self._messages.complete(parts)
        if whole.buttons and parts and (self._outlet.has("edit") or not parts[-1].buttons):
            outcomes.note_post(self._context, last_id, parts[-1]._replace(buttons=whole.buttons))
        return whole

    def _parts(self, whole: Draft) -> list[Part]:
        """Split a reply into messages. On a platform, a staff approval has a note, not buttons."""
        parts, actions = self._messages.parts(whole), self._context.effects.actions
        has_buttons = parts and whole.buttons and not isinstance(self._outlet, TranscriptOutlet)
        if has_buttons and (hidden := actions.for_staff([b.token for b in whole.buttons])):
            others = tuple(each for each in parts[-1].buttons if each.token not in hidden)
            parts[-1] = parts[-1]._replace(buttons=others, note=outcomes.waits_for_staff())
        return parts

    def _write(self, live: LiveReply) -> Draft:
        if not (whole := self._recorded()):
            return self._stream(live)
        step = f"{self.name} text"
        if live.is_replayed or (
            self._context.has_run(step) and "replay" in self._context.step(step)
        ):
            live.write(Listener())
        return whole

    def _show(self, live: LiveReply, part: ReplyPart) -> None:
        live.show(part)
        if self._streaming:
            self._streaming.changed_elsewhere()

    def _recorded(self) -> Draft | None:
        for step in (f"{self.name} text", self._messages.step_of(0)):
            if self._context.has_run(step):
                stored = (self._context.step(step))["whole"]
                choices = {"choices": [button.choice for button in self._buttons]}  # For 0.2.0's.
                return Draft.read(choices | stored) if stored else None
        return None

    def _record(self, draft: Draft, *, posts: bool = False, replay: bool = False) -> Draft:
        """Check a complete reply, record it in a step, and return it with its buttons.

        With ``posts``, the step that posts the first message may hold it, which saves a write.
        ``replay`` says that a rerun must read the stream again, since it has used ``once_stream``.
        """
        check_length(len(draft.text))
        whole = draft._replace(text=check_text(draft.text), buttons=draft.buttons + self._buttons)
        if whole.buttons:
            if not (whole.text.strip() or any(call.is_in_browser for call in whole.calls)):
                raise InvalidValue("A reply with buttons needs some text.")
            self._outlet.check_buttons(whole.buttons)
        if posts and whole.text.strip() and not self._messages.is_posted(0):
            [first, *_] = self._parts(whole)
            self._messages.post(0, first, whole=whole.fields())
        else:
            more = {"replay": True} if replay else {}
            self._context.step(f"{self.name} text", lambda: {"whole": whole.fields(), **more})
        return whole

    def _stream(self, live: LiveReply) -> Draft:
        context, outlet = self._context, self._outlet
        display = (
            ChunkWriter(context, outlet, self.name)
            if isinstance(outlet, TranscriptOutlet)
            else Drafts(self._messages)
        )
        streaming = self._streaming = Streaming(live, display, context.effects.log)
        steps, begun_before = context.effects.steps, context.effects.steps.streams_begun
        draft = streaming.run()
        buttons = buttons_of(live.buttons, self._labels)
        whole = self._record(
            draft._replace(buttons=buttons), replay=steps.streams_begun > begun_before
        )
        if streaming.failure is not None:
            raise streaming.failure
        display.finish(whole)
        return whole
