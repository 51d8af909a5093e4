"""What a request may do in its actor's chat. History is ours: only what is new is taken from it."""

import re
from base64 import b64decode
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, NamedTuple, TypeVar

from django.core.exceptions import ImproperlyConfigured
from django.utils.translation import gettext as _
from pydantic import Field

from chat_state import Click, File, Message, Outcome
from chat_state.contrib._shared import REDELIVERY_WINDOW, REFUSALS
from chat_state.contrib.web import feed, identity, privacy
from chat_state.contrib.web.following import Call, Find, Piece, pieces_of
from chat_state.contrib.web.options import Options
from chat_state.contrib.web.rate import Rate
from chat_state.contrib.web.reading import decision_id
from chat_state.contrib.web.refusals import Refused
from chat_state.contrib.web.view import UNDER_WAY, Said, Shown, View
from chat_state.exceptions import InvalidValue, MissingKey, QueueFull, StoreUnavailable
from chat_state.runtime.events.fields import check_text
from chat_state.runtime.events.message import PageMessage, check_room_on_page, regenerated_id
from chat_state.runtime.replies.content import MAX_LENGTH
from chat_state.stores import tokens
from chat_state.stores.chat.swap import PATIENCE
from chat_state.stores.outages import persistently
from chat_state.stores.records import Snapshot

COUNT, MAX_COUNT = 100, 5000
"""How many messages and replies of a history are read, unless a client asks for more."""
_MAX_FILES = 20
_STATUSES = {Outcome.FORBIDDEN: 403, Outcome.EXPIRED: 410, Outcome.ALREADY_DECIDED: 409}
T = TypeVar("T")
ShortList = Annotated[list[T], Field(max_length=10_000, fail_fast=True)]
"""For each list of objects in a body. An object, or its error, costs far more than its JSON."""


class Incoming(NamedTuple):
    id: str
    text: str
    files: Sequence[File] = ()


def file_of(name: str | None, media_type: str, base64: str) -> File:
    """Its bytes are its reference, so they last as long as the turn."""
    try:
        size = len(b64decode(base64, validate=True))
    except ValueError:
        raise InvalidValue("A file's content must be base64.") from None
    name = check_text(name or "file")[:255]
    return File(name=name, media_type=media_type[:255], size=size, reference=base64)


def content_of(url: str) -> str:
    head, _comma, content = url.partition(",")
    if not (head.startswith("data:") and head.endswith(";base64")):
        raise InvalidValue("A file must come as a data: URL in base64. No address is fetched.")
    return content


class Chat:
    def __init__(self, options: Options, actor: object, chat: str) -> None:
        self.channel, self._actor = options.channel, str(actor)
        self.key = identity.conversation(actor, chat)
        self._where = self.channel.scope.conversation(self.key)
        self._visible = partial(privacy.visible, options=options, actor=self._actor)
        self._rate = Rate(self.channel, self._actor, options.rate)

    def view(self, count: int = COUNT, version: str | None = None) -> View:
        """A ``version`` that the head had before this call saves one read."""
        return self._visible(feed.view_of(self.channel.setup, self._where, count, version))

    def reader(self, count: int, is_visitor: bool) -> feed.Reader:
        return feed.Reader(
            self.channel.setup, self._where, count, self._actor, self._visible, is_visitor
        )

    def _check_limits(self, event_id: str) -> Snapshot:
        """Refuse a new event past a limit, whatever is queued. One that is known passes."""
        turn_id = self._where.turn_id("web", event_id)
        load = partial(self.channel.setup.turns.load, self._where, turn_id)
        snapshot = persistently(load, PATIENCE)
        if not (snapshot.turn or snapshot.event_finished):
            check_room_on_page(snapshot)
            self._rate.count(turn_id)
        return snapshot

    # Messages

    def send(self, incoming: Incoming, *, again: bool = False) -> Outcome:
        """A message that is known is not answered anew, unless ``again`` asks for that."""
        incoming = _checked(incoming)
        snapshot = self._check_limits(incoming.id)
        view = self.view(version=snapshot.head.version)
        if (known := view.said(incoming.id)) is None:
            return self._dispatch(self._message(incoming))
        if known.text != incoming.text:
            raise InvalidValue(_("A message cannot be edited. Send a new one."))
        if again and known != view.messages[-1]:
            raise InvalidValue(_("Only the last message can be answered again."))
        return self._answer_again(view, known, incoming) if again else Outcome.DUPLICATE

    def _answer_again(self, view: View, said: Said, incoming: Incoming) -> Outcome:
        answer = view.answer_of(said.turn)
        if view.state(answer) in UNDER_WAY:
            return Outcome.DUPLICATE
        if view.state(answer) == "failed":  # It goes on from its steps, and so repeats none.
            self._rate.count()
            for turn in view.progress(answer):
                self.channel.retry(turn, fresh=True)
            return Outcome.QUEUED
        replies = view.replies(answer)
        replaces = (answer, *{each.turn for each in replies} - {answer})
        incoming = incoming._replace(id=regenerated_id(incoming.id, answer))
        self._check_limits(incoming.id)
        outcome = self._dispatch(self._message(incoming, replaces=replaces))
        for reply in replies:
            if reply.approval and reply.approval.state == "open":
                self.channel.thread(self.key).revoke(reply.draft.buttons[0].token)
        return outcome

    def _message(self, incoming: Incoming, **more: Any) -> Message:
        return PageMessage(
            id=incoming.id,
            conversation=self.key,
            text=incoming.text,
            actor=self._actor,
            is_mention=True,
            is_private=True,
            files=tuple(incoming.files),
            dedup_ttl=REDELIVERY_WINDOW,
            **more,
        )

    def stop(self, turn: str | None = None) -> int:
        return self.channel.cancel(self.key, turn_id=turn)

    # Buttons

    def click(self, token: str, id_: str) -> Outcome:
        """All clicks on one approval are one event, so its turn is known by the approval.

        Any other button can be pressed again and again, so its clicks count as messages.
        """
        action_id = tokens.action_id(self.channel.store.key_prefix, token)
        reply = self._reply_with(lambda each: token in (b.token for b in each.draft.buttons))
        if not (reply and reply.approval):
            click = self._click(f"click {_checked_id(id_)}", token)
            self._check_limits(click.id)
            return self._dispatch(click)
        outcome = self._dispatch(self._click(decision_id(action_id), token))
        action = self.channel.setup.turns.load(self._where, action_id=action_id).action
        [choice] = (button.choice for button in reply.draft.buttons if button.token == token)
        if action and action.choice != choice:
            raise Refused(409, REFUSALS[Outcome.ALREADY_DECIDED])
        return outcome

    def asking(self, decisions: Mapping[str, bool]) -> tuple[Shown, str]:
        """The reply whose calls these are, by their ids, and the token for what they add up to."""
        reply = self._reply_with(lambda each: not _asked(each).isdisjoint(decisions))
        if reply is None:
            raise Refused(404, _("This chat has asked for no such approval."))
        if _asked(reply) != decisions.keys():
            raise InvalidValue(_("Calls that were asked about together are decided together."))
        choice = "approve" if all(decisions.values()) else "deny"
        return reply, next(b.token for b in reply.draft.buttons if b.choice == choice)

    def _reply_with(self, is_meant: Callable[[Shown], bool]) -> Shown | None:
        for count in (COUNT, MAX_COUNT):
            view = self.view(count)
            if found := [*filter(is_meant, view.replies())]:
                return found[-1]
            if not view.has_earlier:
                break
        return None

    def _click(self, id_: str, token: str) -> Click:
        key, actor = self.key, self._actor
        return Click(
            id=id_, conversation=key, token=token, actor=actor, dedup_ttl=REDELIVERY_WINDOW
        )

    def _dispatch(self, event: Message | Click) -> Outcome:
        try:
            outcome = self.channel.dispatch(event)
        except (InvalidValue, MissingKey, QueueFull, StoreUnavailable):
            raise
        except Exception:
            if not (self.channel.setup.delivery.answers_caller and self._has_run(event)):
                raise
            # An inline handler has failed. It is logged, and the view says so.
            return Outcome.QUEUED
        if outcome in _STATUSES:
            raise Refused(_STATUSES[outcome], REFUSALS[outcome])
        if outcome is Outcome.DROPPED:
            raise Refused(409, _("The last message is still being answered, so this was dropped."))
        if outcome is Outcome.IGNORED:
            raise ImproperlyConfigured(f"Channel {self.channel.name!r} has no on_message handler.")
        return outcome

    def _has_run(self, event: Message | Click) -> bool:
        """Whether its turn is stored and has begun. If not, no handler can have raised."""
        turn_id = self._where.turn_id("web", event.id)
        load = partial(self.channel.setup.turns.load, self._where, turn_id)
        snapshot = persistently(load, PATIENCE)
        return snapshot.event_finished or bool(snapshot.turn and snapshot.turn.attempt)


def answer_to(message_id: str) -> Find:
    return lambda view: view.answer_of(said.turn) if (said := view.said(message_id)) else None


def answer_with(reply: Shown) -> Find:
    return lambda view: view.answer_of(reply.turn)


def current_answer(view: View) -> Find:
    """The one that is current now, also when a later one has begun."""
    answer = view.current_answer()
    asked = [said for said in view.messages if said.turn == answer]
    return answer_to(asked[-1].id) if asked else lambda later: answer


def open_calls(pieces: Iterable[Piece]) -> list[Call]:
    return [p for p in pieces if isinstance(p, Call) and p.approval and p.approval.state == "open"]


def _asked(reply: Shown) -> set[str]:
    return {piece.id for piece in pieces_of([reply]) if isinstance(piece, Call) and piece.approval}


def _checked(incoming: Incoming) -> Incoming:
    if not (incoming.text.strip() or incoming.files):
        raise InvalidValue(_("A message needs some text or a file."))
    if len(incoming.text) > MAX_LENGTH or len(incoming.files) > _MAX_FILES:
        limits = {"text": f"{MAX_LENGTH:,}", "files": _MAX_FILES}
        raise Refused(
            413, _("A message has at most %(text)s characters and %(files)s files.") % limits
        )
    return Incoming(_checked_id(incoming.id), check_text(incoming.text), incoming.files)


def _checked_id(id_: str) -> str:
    if not re.fullmatch(r"[!-~]{1,200}", id_):
        raise InvalidValue("An id is 1 to 200 ASCII characters, with no space.")
    return id_
