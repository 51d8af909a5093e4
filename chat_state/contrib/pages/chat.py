"""What a request may do in its actor's chat.

The server owns the history, so only what is new is taken from a request.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import dropwhile
from typing import Annotated, Any, NamedTuple, TypeVar
from urllib.parse import quote

from django.core.exceptions import ImproperlyConfigured
from django.http import HttpRequest
from django.utils.translation import gettext as _
from pydantic import Field

from chat_state import Click, Message, Outcome
from chat_state.contrib.agents.approvals import ANSWERS
from chat_state.contrib.agents.client_tools import OFFERED, Offered
from chat_state.contrib.pages import feed, identity, privacy
from chat_state.contrib.pages.attachments import MAX_FILES, Attachment, Attachments
from chat_state.contrib.pages.following import AnswerPiece, CallPiece, FindAnswer, pieces_of
from chat_state.contrib.pages.options import Options
from chat_state.contrib.pages.rate import Rate
from chat_state.contrib.pages.refusals import Refused
from chat_state.contrib.pages.view import UNDER_WAY, BotMessage, UserMessage, View
from chat_state.contrib.platforms import REDELIVERY_WINDOW, REFUSALS
from chat_state.exceptions import InvalidValue, MissingKey, OverBudget, QueueFull, StoreUnavailable
from chat_state.runtime import feedback
from chat_state.runtime.effects import withdrawals
from chat_state.runtime.effects.chats import check_title
from chat_state.runtime.effects.entries import message_ref
from chat_state.runtime.effects.spending import check_before_dispatch
from chat_state.runtime.events.click import PartialApproval, decision_id
from chat_state.runtime.events.fields import check_text
from chat_state.runtime.events.message import PageMessage, check_room_on_page, regenerated_id
from chat_state.runtime.events.terms import Terms
from chat_state.runtime.outlet import Button
from chat_state.runtime.replies.content import MAX_LENGTH
from chat_state.stores import tokens
from chat_state.stores.chat.swap import PATIENCE
from chat_state.stores.codec import readable
from chat_state.stores.ids import digest, is_entry_id
from chat_state.stores.outages import retry_on_outage
from chat_state.stores.records import Snapshot, StoredAction

COUNT, MAX_COUNT = 100, 5000
"""How many messages and replies of a history are read, unless a client asks for more."""
_STATUSES = {Outcome.FORBIDDEN: 403, Outcome.EXPIRED: 410, Outcome.ALREADY_DECIDED: 409}
T = TypeVar("T")
ShortList = Annotated[list[T], Field(max_length=10_000, fail_fast=True)]
"""The bounded type for each list of objects in a request's body.

A parsed object, or its error, costs far more than its JSON.
"""


class Incoming(NamedTuple):
    """A user's message as a client has sent it, in any protocol."""

    id: str
    text: str
    files: Sequence[Attachment] = ()
    sent: Mapping[str, Any] = {}
    """The client's own fields, for ``context``."""
    tools: Sequence[Offered] = ()
    """The tools that the client can run."""


class Answers(NamedTuple):
    """What a client says of the calls that wait for it, by their ids."""

    decisions: Mapping[str, Mapping[str, Any]]
    """The user's decisions. Each has "approved", and may have a "reason"."""
    results: Mapping[str, Mapping[str, Any]]
    """The outcomes of the calls that the client ran. Each has a "result" or an "error"."""


class WebChat:
    """One actor's chat, as one request reads and changes it."""

    def __init__(
        self, request: HttpRequest, options: Options, actor: object, chat: str, prefix: str
    ) -> None:
        self._context_for = partial(options.context_for, request)
        self.channel, self._actor = options.channel, str(actor)
        self.key = identity.conversation(actor, chat)
        self.where = self.channel.scope.conversation(self.key)
        self._visible = partial(privacy.visible, options=options, actor=self._actor)
        self._rate = Rate(self.channel, self._actor, options.rate)
        self._upload_rate = Rate(self.channel, self._actor, options.rate, "uploads")
        address = f"{prefix}/chats/{quote(chat, safe='')}/files"
        self.attachments = Attachments(self.channel.setup, self.where, self._actor, address)

    def view(self, count: int = COUNT, version: str | None = None) -> View:
        """Read the chat as its actor may see it.

        A ``version`` that the head had before this call saves one read.
        """
        return self._visible(feed.view_of(self.channel.setup, self.where, count, version))

    def reader(self, count: int, is_visitor: bool) -> feed.Reader:
        return feed.Reader(
            self.channel.setup, self.where, count, self._actor, self._visible, is_visitor
        )

    def _check_limits(self, event_id: str) -> Snapshot:
        """Refuse a new event that is past the queue's or the rate's limit.

        Return the snapshot. The limits apply whatever is queued. An event that is known already
        passes.
        """
        turn_id = self.where.turn_id("web", event_id)
        load = partial(self.channel.setup.turns.load, self.where, turn_id)
        snapshot = retry_on_outage(load, PATIENCE)
        if not (snapshot.turn or snapshot.event_finished):
            check_room_on_page(snapshot)
            self._rate.count(turn_id)
        return snapshot

    def rename(self, title: str) -> str | None:
        """Set the chat's title, and return it as it is stored. None if there is no such chat."""
        title = check_title(title)
        return title if self.channel.setup.storage.chats.rename(self.where, title) else None

    def count_upload(self) -> None:
        """Count an upload towards the actor's rate, or refuse it."""
        self._upload_rate.count()

    # Messages

    def send(
        self,
        incoming: Incoming,
        *,
        again: bool = False,
        edit: bool = False,
        only_if_safe: bool = False,
    ) -> Outcome:
        """Dispatch a message. A known one is answered anew only with ``again`` or ``edit``.

        With ``only_if_safe``, ``again`` is refused unless ``View.is_safe_to_replace`` allows it.
        """
        incoming = _checked(incoming)
        snapshot = self._check_limits(incoming.id)
        view = self.view(version=snapshot.head.version)
        if edit:
            return self._edit(view, incoming)
        if again:
            _check_no_person_answered(view, incoming.id)
        if again and snapshot.head.staff_ref:
            raise Refused(409, _("A person has this chat now, so no new answer would come."))
        if (known := view.user_message(incoming.id)) is None:
            is_past = (
                snapshot.turn or snapshot.event_finished
            )  # Its files must not be stored again.
            return Outcome.DUPLICATE if is_past else self._dispatch(self._message(incoming))
        if known.text != incoming.text:
            raise InvalidValue(_("Another message has this id. Reload the page."))
        if again and known != view.messages[-1]:
            raise InvalidValue(_("Only the last message can be answered again."))
        return (
            self._answer_again(view, known, incoming, only_if_safe) if again else Outcome.DUPLICATE
        )

    def text_of(self, id_: str) -> str | None:
        """Return the text of the message with this id, however old, or None if there is none."""
        if said := self.view().user_message(id_):
            return said.text
        setup, ref = self.channel.setup, message_ref(self.where, "web", id_)
        entries = setup.storage.transcripts.of_message(ref, setup.rules.retention)
        return readable(entries[0].text) if entries else None

    def _answer_again(
        self, view: View, said: UserMessage, incoming: Incoming, only_if_safe: bool
    ) -> Outcome:
        answer = view.answer_of(said.turn)
        if view.state(answer) in UNDER_WAY:
            return Outcome.DUPLICATE
        if view.state(answer) == "failed":  # It goes on from its steps, and so repeats none.
            self._rate.count()
            self._context_for({**incoming.sent})  # It may refuse.
            for turn in view.progress(answer):
                self.channel.retry(turn, fresh=True)
            return Outcome.QUEUED
        if only_if_safe and not view.is_safe_to_replace(answer):
            raise _gone_on()
        self._check_not_dropped(view, ())
        own = [*map(self.attachments.shown, said.files)]
        if all(each.url for each in own):
            incoming = incoming._replace(files=own)
        message = self._message_again(incoming, answer)
        self._withdraw(replaces := view.ids_to_replace([said, *view.replies(answer)]))
        # A click may have come since the view was read.
        if only_if_safe and self.view().has_been_approved(answer):
            raise _gone_on()
        for turn in view.failed_decisions(view.replies(answer)):
            self.channel.discard(turn)
        return self._dispatch(replace(message, replaces=replaces))

    def _edit(self, view: View, incoming: Incoming) -> Outcome:
        """Replace a message, and all that follows it, with its edited version.

        A message that the history lacks, such as one that was stopped while it waited, is sent as
        new.
        """
        count = MAX_COUNT if view.has_earlier and not view.user_message(incoming.id) else COUNT
        view = view if count == COUNT else self.view(count)
        said = view.user_message(incoming.id)
        if (
            said
            and said.text == incoming.text
            and self.attachments.are_same(said.id, said.files, incoming.files)
        ):
            return Outcome.DUPLICATE  # The same edit again, or one that changes nothing.
        _check_no_person_answered(view, incoming.id)
        message = self._message_again(incoming, digest(said.turn if said else "", incoming.text))
        if said is None:
            return self._dispatch(message)
        later = view.items[view.items.index(said) :]
        answers = {view.answer_of(item.turn) for item in later if isinstance(item, UserMessage)}
        stopped = {t: each for t, each in view.turns.items() if view.answer_of(t) in answers}
        stopped |= view.failed_decisions(later)
        self._check_not_dropped(view, [turn for turn, each in stopped.items() if each.can_stop])
        for turn, progress in reversed(stopped.items()):  # Or a later one would start.
            self.channel.discard(turn) if progress.state == "failed" else self.stop(turn)
        # What they were to replace, what they had shown, and what a later click is yet to say.
        more = [id_ for each in stopped.values() for id_ in each.replaces]
        more += view.clicks_after(said.turn)
        if stopped:
            view = self.view(count + len(stopped))
            later += [reply for answer in answers for reply in view.replies(answer)]
        self._withdraw(replaces := view.ids_to_replace(later, more))
        return self._dispatch(replace(message, replaces=replaces))

    def _check_not_dropped(self, view: View, to_be_stopped: Collection[str]) -> None:
        """Raise ``Refused`` if the channel would drop a new message because it is busy.

        Call this before anything is stopped or withdrawn for that message.
        """
        rules = self.channel.setup.rules
        busy = {turn for turn, each in view.turns.items() if each.state in UNDER_WAY}
        if rules.mode.drops and not rules.on_overlap and busy.difference(to_be_stopped):
            raise _dropped()

    def _message_again(self, incoming: Incoming, version: str) -> Message:
        """Build a message that is edited or answered again, under a new id.

        An id whose turn has finished and changed nothing was stopped as it waited, and is passed
        over.
        """
        while True:
            snapshot = self._check_limits(id_ := regenerated_id(incoming.id, version))
            if not snapshot.event_finished:
                break
            version = digest(version)
        message = self._message(incoming._replace(id=id_))
        try:
            if not snapshot.head.staff_ref:
                check_before_dispatch(self.channel.setup, message)
        except OverBudget as error:  # The old answer would be gone, and no new one would come.
            raise Refused(409, error.reply) from None
        return message

    def _withdraw(self, replaces: Sequence[str]) -> None:
        """Revoke the approvals that go with these turns and entries.

        The new message's turn does so too, but a click could come before that starts.
        """
        setup, entry_ids = self.channel.setup, [*filter(is_entry_id, replaces)]
        entries = setup.storage.transcripts.get(self.where, entry_ids)
        withdrawals.withdraw(setup, self.where, replaces, entries)

    def _message(self, incoming: Incoming) -> Message:
        return PageMessage(
            id=incoming.id,
            conversation=self.key,
            text=incoming.text,
            actor=self._actor,
            is_mention=True,
            is_private=True,
            data={OFFERED: [each._asdict() for each in incoming.tools]} if incoming.tools else None,
            context=self._context_for({**incoming.sent}),  # It may refuse, so it comes first.
            files=self.attachments.for_message(incoming.id, incoming.files),
            dedup_ttl=REDELIVERY_WINDOW,
        )

    def stop(self, turn: str | None = None) -> int:
        return self.channel.cancel(self.key, turn_id=turn)

    def give_feedback(self, id_: str, score: int | None, comment: str) -> None:
        """Score a reply. ``id_`` is the reply's, or an answer's, which means its last reply."""
        self._rate.count()
        reply = self._reply_with(
            lambda view, r: bool(r.entry_id) and id_ in (r.id, view.answer_of(r.turn))
        )
        setup = self.channel.setup
        if not (reply and feedback.give(setup, self.where, reply.entry_id, score, comment)):
            raise Refused(404, _("This chat has no such reply."))

    # Buttons

    def click(self, token: str, id_: str) -> Outcome:
        """Dispatch a click on the button with this token.

        A button that is no approval's can be pressed again and again, so its clicks count as
        messages.
        """
        reply = self._reply_with(lambda view, each: token in (b.token for b in each.draft.buttons))
        if not (reply and any(token in each.tokens for each in reply.approvals)):
            click = self._click(f"click {_checked_id(id_)}", token)
            self._check_limits(click.id)
            return self._dispatch(click)
        [button] = (each for each in reply.draft.buttons if each.token == token)
        return self._decide(button)

    def _decide(self, button: Button, data: object = None, denied: Collection[str] = ()) -> Outcome:
        """Press an approval's button. Raise ``Refused`` if it has been decided otherwise.

        All clicks on one approval are one event, so its turn is known by the approval. ``denied``
        has the ids of the calls that an approving click leaves out.
        """
        action_id = tokens.action_id(self.channel.store.key_prefix, button.token)
        click = replace(self._click(decision_id(action_id), button.token), data=data)
        if denied:
            click = PartialApproval(**vars(click), denied_calls=[*denied])
        outcome = self._dispatch(click)
        action = self.channel.setup.turns.load(self.where, action_id=action_id).action
        if action and not _is_decided_so(action, button.token, denied):
            raise Refused(409, REFUSALS[Outcome.ALREADY_DECIDED])
        return outcome

    def asking(self, answers: Answers) -> BotMessage:
        """Return the newest reply that has asked about any of the calls in ``answers``."""
        ids = {*answers.decisions, *answers.results}
        reply = self._reply_with(lambda view, each: any(c.id in ids for c in asked_in(each)))
        if reply is None:
            raise Refused(404, _("This chat has asked for no such approval."))
        return reply

    def answer(self, reply: BotMessage, answers: Answers) -> None:
        """Decide a reply's approval. The model is told of a client's call that has no result."""
        asked = asked_in(reply)
        if {call.id for call in asked if call.is_for_user} != answers.decisions.keys():
            raise InvalidValue(_("Calls that were asked about together are decided together."))
        choices = [each["approved"] for each in answers.decisions.values()]
        # Only an agent reads the single answers. A handler of the user's own gets one choice.
        is_by_agent = bool(reply.approval and reply.approval.tools)
        is_approved = (any if is_by_agent else all)(choices)
        choice = "approve" if is_approved else "deny"
        denied = [id_ for id_, each in answers.decisions.items() if not each["approved"]]
        given = {**answers.results, **answers.decisions}
        own = {call.id: given[call.id] for call in asked if call.id in given}
        button = next(each for each in reply.draft.buttons if each.choice == choice)
        self._decide(button, {ANSWERS: own}, denied if is_approved else ())

    def _reply_with(self, is_meant: Callable[[View, BotMessage], bool]) -> BotMessage | None:
        for count in (COUNT, MAX_COUNT):
            view = self.view(count)
            if found := [reply for reply in view.replies() if is_meant(view, reply)]:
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
            outcome = Outcome.QUEUED  # An inline handler has failed, which the view will say.
        if outcome in _STATUSES:
            raise Refused(_STATUSES[outcome], REFUSALS[outcome])
        if outcome is Outcome.DROPPED:
            raise _dropped()
        if outcome is Outcome.IGNORED:
            raise ImproperlyConfigured(f"Channel {self.channel.name!r} has no on_message handler.")
        if isinstance(event, Message):
            self.attachments.mark_sent(event)
        return outcome

    def _has_run(self, event: Message | Click) -> bool:
        """Whether the event's turn is stored and has begun. If not, no handler can have raised."""
        turn_id = self.where.turn_id("web", event.id)
        load = partial(self.channel.setup.turns.load, self.where, turn_id)
        snapshot = retry_on_outage(load, PATIENCE)
        return snapshot.event_finished or bool(snapshot.turn and snapshot.turn.attempt)


def _check_no_person_answered(view: View, message_id: str) -> None:
    later = dropwhile(lambda item: item is not view.user_message(message_id), view.items)
    if any(isinstance(item, BotMessage) and item.draft.author for item in later):
        raise Refused(409, _("A person has replied since, so this message stays as it is."))


def _is_decided_so(action: StoredAction, token: str, denied: Collection[str]) -> bool:
    """Whether an approval was decided by this token, with just these calls left out."""
    terms = Terms.unpack(action.terms)
    has_choice = terms and terms.choices.get(digest(token)) == action.choice
    return bool(terms and has_choice and {*terms.denied_calls} == {*denied})


def _gone_on() -> Refused:
    return Refused(409, _("This answer cannot be replaced, since the chat has gone on from it."))


def _dropped() -> Refused:
    return Refused(409, _("The last message is still being answered, so this was dropped."))


def answer_to(message_id: str) -> FindAnswer:
    """Return a ``FindAnswer`` for the answer to the user's message with this id."""
    return lambda view: (
        view.answer_of(said.turn) if (said := view.user_message(message_id)) else None
    )


def answer_with(reply: BotMessage) -> FindAnswer:
    """Return a ``FindAnswer`` for the answer of which this reply is a part."""
    return lambda view: view.answer_of(reply.turn)


def current_answer(view: View) -> FindAnswer:
    """Return a ``FindAnswer`` for this view's current answer, even after a later one has begun."""
    answer = view.current_answer()
    asked = [said for said in view.messages if said.turn == answer]
    return answer_to(asked[-1].id) if asked else lambda later: answer


def open_calls(pieces: Iterable[AnswerPiece]) -> list[CallPiece]:
    """Return the calls whose approval is still open."""
    return [
        p for p in pieces if isinstance(p, CallPiece) and p.approval and p.approval.state == "open"
    ]


def asked_in(reply: BotMessage) -> list[CallPiece]:
    """Return the calls for which this reply has asked an approval."""
    return [
        piece for piece in pieces_of([reply]) if isinstance(piece, CallPiece) and piece.approval
    ]


def _checked(incoming: Incoming) -> Incoming:
    if not (incoming.text.strip() or incoming.files):
        raise InvalidValue(_("A message needs some text or a file."))
    if len(incoming.text) > MAX_LENGTH or len(incoming.files) > MAX_FILES:
        limits = {"text": f"{MAX_LENGTH:,}", "files": MAX_FILES}
        raise Refused(
            413, _("A message has at most %(text)s characters and %(files)s files.") % limits
        )
    return incoming._replace(id=_checked_id(incoming.id), text=check_text(incoming.text))


def _checked_id(id_: str) -> str:
    if not re.fullmatch(r"[!-~]{1,200}", id_):
        raise InvalidValue("An id is 1 to 200 ASCII characters, with no space.")
    return id_
