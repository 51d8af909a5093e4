"""The messages of one reply on a platform. Each is a step, so a rerun goes on where it stopped."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from time import time
from typing import Any

from chat_state.exceptions import ReplyRefused
from chat_state.process.user_code import call_user
from chat_state.runtime.outlet import Outlet, Part, TranscriptOutlet
from chat_state.runtime.replies import markdown
from chat_state.runtime.replies.content import Draft
from chat_state.runtime.replies.context import ReplyContext
from chat_state.runtime.replies.splitting import parts_of


def or_as_plain_text(send: Callable[[Part], Any], part: Part) -> Any:
    with suppress(*[ReplyRefused] if part.has_markup else []):
        return send(part)
    return send(part.plain())


def _with_cards_and_sources(draft: Draft) -> str:
    """Return the reply's text for a platform, followed by its cards' text and a list of sources."""
    if not draft.parts:
        return draft.signed_text
    as_text = markdown.escape if draft.is_markdown else str
    links = (
        f"- [{as_text(each.title or each.url)}](<{as_text(each.url)}>)"
        if draft.is_markdown and not each.url.startswith("/")
        else as_text(f"{each.title}: {each.url}" if each.title else each.url)
        for each in draft.sources
    )
    paragraphs = draft.signed_text, *(as_text(card.text) for card in draft.cards), "\n".join(links)
    return "\n\n".join(filter(None, paragraphs))


class PostedMessages:
    """Posts, edits and deletes the messages of one reply, numbered in the order of posting.

    If a message is gone, its text moves on to the next.
    """

    def __init__(self, context: ReplyContext, outlet: Outlet, name: str) -> None:
        self.context, self.outlet, self._name = context, outlet, name
        self.shown: dict[int, Part] = {}
        """The content of each message by number, as far as this attempt knows it."""
        self.gone: set[int] = set()

    def parts(self, draft: Draft) -> list[Part]:
        is_page = isinstance(self.outlet, TranscriptOutlet)
        text = draft.text if is_page else _with_cards_and_sources(draft)
        split = partial(parts_of, text, draft.is_markdown, self.outlet)
        is_quick = len(text) < self.outlet.limit and not draft.is_markdown
        parts: list[Part] = split() if is_quick else call_user(split)
        return parts and [*parts[:-1], parts[-1]._replace(buttons=draft.buttons)]

    def is_posted(self, number: int) -> bool:
        return self.context.has_run(self.step_of(number))

    def step_of(self, number: int, verb: str = "post") -> str:
        return f"{self._name} {verb} {number}"

    def id_of(self, number: int) -> Any:
        return (self.context.step(self.step_of(number)))["id"]

    def post(self, number: int, part: Part, *, is_draft: bool = False, whole: Any = None) -> None:
        """Post a message, unless an attempt has. For a draft, the caller keeps the rate limit."""
        context, outlet, step = self.context, self.outlet, self.step_of(number)
        tried_at = None if context.has_run(step) else self._note_try(number)

        def post() -> dict[str, Any]:
            if tried_at and (found := outlet.find(step, tried_at)):
                return {"id": found, "whole": whole, "is_draft": outlet.has("edit")}
            id_ = or_as_plain_text(outlet.post, part._replace(mark=step))
            self.shown[number] = part
            return {"id": id_, "whole": whole, "is_draft": is_draft}

        if is_draft:
            context.step(step, post)
        elif not (context.paced_step(step, outlet, "post", post))["is_draft"]:
            self.shown[number] = part

    def _note_try(self, number: int) -> float | None:
        """Record that a post is being tried, and return when an earlier try began, if one did.

        The earlier post may have reached the platform, with its response lost.
        """
        if not (self.outlet.has("find") and self.context.effects.log.lease):
            return None
        was_tried = self.context.has_run(step := self.step_of(number, "try"))
        tried_at: float = self.context.step(step, time)
        return tried_at if was_tried else None

    def edit(self, number: int, id_: Any, part: Part) -> dict[str, bool]:
        """Edit a message. This blocks.

        A message that cannot be changed, as when someone has deleted it, is marked as gone.
        """
        try:
            or_as_plain_text(partial(self.outlet.edit, id_), part)
            self.shown[number] = part
        except ReplyRefused:
            self.delete(number, id_)
        return {"is_gone": number in self.gone}

    def delete(self, number: int, id_: Any) -> None:
        with suppress(ReplyRefused):  # It is gone already.
            self.outlet.delete(id_)
        self.gone.add(number)

    def complete(self, parts: list[Part]) -> Any:
        """Post, edit and delete messages so that they show just these parts.

        Returns the id of the last message.
        """
        numbers, last = count(), None
        for part in parts:
            while not self._settle(last := next(numbers), part):
                pass
        while self.is_posted(number := next(numbers)):  # A draft may have been longer.
            delete = partial(self.delete, number, self.id_of(number))
            step = self.step_of(number, "delete")
            self.context.paced_step(step, self.outlet, "edit", delete)
        return None if last is None else self.id_of(last)

    def _settle(self, number: int, part: Part) -> bool:
        self.post(number, part)
        posted = self.context.step(self.step_of(number))
        step = self.step_of(number, "edit")
        if number in self.gone:
            edited = self.context.step(step, lambda: {"is_gone": True})
        elif self.shown.get(number) != part:
            edit = partial(self.edit, number, posted["id"], part)
            edited = self.context.paced_step(step, self.outlet, "edit", edit)
        else:
            edited = posted["is_draft"] and self.context.step(step)
        return not (edited and edited["is_gone"])
