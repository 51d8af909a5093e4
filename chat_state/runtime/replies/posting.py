"""One reply. Once it is whole, its text and its buttons stand for every attempt."""

from chat_state.exceptions import InvalidValue
from chat_state.process.callers import Caller
from chat_state.runtime.events.fields import check_text
from chat_state.runtime.outlet import Outlet
from chat_state.runtime.replies import outcomes
from chat_state.runtime.replies.chunks import ChunkWriter
from chat_state.runtime.replies.content import Draft, Names, Source, buttons_of, check_length
from chat_state.runtime.replies.drafts import Drafts
from chat_state.runtime.replies.messages import Messages
from chat_state.runtime.replies.shared import Shared
from chat_state.runtime.replies.streaming import Streaming
from chat_state.stores.ids import nonce


class Posting:
    def __init__(self, shared: Shared, outlet: Outlet, tokens: Names, labels: Names) -> None:
        self._shared, self._outlet, self._labels = shared, outlet, labels
        self._buttons = buttons_of(tokens, labels)
        self.name = shared.effects.log.next_id("reply") if shared.effects.log.lease else nonce()
        self._messages = Messages(shared, outlet, self.name)

    async def send(self, caller: Caller, content: Draft | Source) -> Draft:
        if whole := await self._recorded(caller):
            if isinstance(content, Source) and content.is_replayed:
                await content.write(caller, _nothing)
        elif isinstance(content, Source):
            whole = await self._stream(caller, content)
        else:
            whole = await self._record(caller, content, posts=True)
        parts = await self._messages.parts(caller, whole)
        last_id = await self._messages.complete(caller, parts)
        if whole.buttons and self._outlet.has("edit"):
            await caller.store(outcomes.note_post, self._shared, last_id, parts[-1])
        return whole

    async def _recorded(self, caller: Caller) -> Draft | None:
        for step in (f"{self.name} text", self._messages.step_of(0)):
            if self._shared.has_run(step):
                stored = (await self._shared.step(caller, step))["whole"]
                choices = {"choices": [button.choice for button in self._buttons]}  # For 0.2.0's.
                return Draft.read(choices | stored) if stored else None
        return None

    async def _record(self, caller: Caller, draft: Draft, *, posts: bool = False) -> Draft:
        """With ``posts``, the first message's step may hold it, which saves a write."""
        check_length(len(draft.text))
        whole = draft._replace(text=check_text(draft.text), buttons=draft.buttons + self._buttons)
        if whole.buttons:
            if not whole.text.strip():
                raise InvalidValue("A reply with buttons needs some text.")
            self._outlet.check_buttons(whole.buttons)
        if posts and whole.text.strip() and not self._messages.is_posted(0):
            [first, *_] = await self._messages.parts(caller, whole)
            await self._messages.post(caller, 0, first, whole=whole.fields())
        else:
            await self._shared.step(caller, f"{self.name} text", lambda: {"whole": whole.fields()})
        return whole

    async def _stream(self, caller: Caller, source: Source) -> Draft:
        shared, is_page = self._shared, self._outlet.shows_transcript
        display = ChunkWriter(shared, self.name) if is_page else Drafts(self._messages)
        streaming = Streaming(source, display, shared.effects.log.lease)
        draft = await streaming.run(caller)
        buttons = buttons_of(source.buttons, self._labels)
        whole = await self._record(caller, draft._replace(buttons=buttons))
        if streaming.failure is not None:
            raise streaming.failure
        await display.finish(caller, whole)
        return whole


async def _nothing() -> None:
    pass
