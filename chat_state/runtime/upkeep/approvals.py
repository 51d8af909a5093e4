"""``channel.approvals`` and ``channel.decide``: open approvals, for staff."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import takewhile

from chat_state.exceptions import InvalidValue
from chat_state.runtime.effects.entries import note_in, reply_view_in
from chat_state.runtime.events.click import Click, decision_id
from chat_state.runtime.events.fields import identifier
from chat_state.runtime.events.payload import Outcome
from chat_state.runtime.events.staff import StaffDecision
from chat_state.runtime.events.terms import Terms
from chat_state.runtime.setup import Setup
from chat_state.runtime.transcripts import public
from chat_state.stores import tokens
from chat_state.stores.arguments import check_key
from chat_state.stores.ids import is_digest
from chat_state.stores.records import EntryQuery, StoredAction


@dataclass(frozen=True)
class Approval:
    """An approval that nobody has decided yet."""

    id: str
    """The id to pass to ``channel.decide``."""
    conversation: str
    name: str
    question: str
    """The text that was posted with it. It is empty if there is none, or if that is gone."""
    choices: tuple[str, ...]
    user_id: str | None
    """The user whose turn asked for the approval."""
    is_for_staff: bool
    created_at: datetime


def open_approvals(setup: Setup, key: str | None) -> list[Approval]:
    actions = setup.storage.actions
    if key is None:
        found = actions.open_in_channel(setup.scope)
    else:
        found = actions.open_in(setup.scope.conversation(identifier(key, "conversation")))
    return sorted(among(setup, found), key=lambda approval: approval.created_at)


def among(setup: Setup, actions: Iterable[StoredAction]) -> Iterator[Approval]:
    """Yield the approvals among these actions.

    This leaves out callbacks, and the approvals that only a failed attempt has made.
    """
    for action in actions:
        terms = Terms.unpack(action.terms)
        if not (terms and terms.is_approval):
            continue
        question = _question(setup, action, terms)
        if question or not terms.siblings:
            yield Approval(
                action.id,
                action.conversation.key,
                action.name,
                question,
                tuple(filter(None, terms.choices.values())),
                terms.user_id,
                terms.is_for_staff,
                datetime.fromtimestamp(action.created_at, UTC),
            )


def _question(setup: Setup, action: StoredAction, terms: Terms) -> str:
    """An approval's text: from the entry with its buttons, or else from what a platform got."""
    query = EntryQuery(setup.scope, None, action.conversation, setup.rules.retention)
    found = setup.storage.transcripts.find(query, 20) if setup.rules.keeps_transcripts else ()
    for entry in map(public, takewhile(lambda e: e.created_at >= action.created_at, found)):
        shown = reply_view_in(entry.data).get("tokens", ())
        ids = {tokens.action_id(setup.store.key_prefix, token) for token in shown}
        if entry.text and action.id in (*ids, note_in(entry.data).get("asked")):
            return entry.text
    return "".join(span[0] for post in terms.posts[-1:] for span in post.get("spans", ()))


def decide(
    setup: Setup, id_: str, choice: str, by: str, dispatch: Callable[[Click], Outcome]
) -> Outcome:
    by, choice = identifier(by, "by"), check_key(choice, "choice")
    action = setup.storage.actions.get(id_) if is_digest(check_key(id_, "id")) else None
    terms = action and action.conversation.scope == setup.scope.id and Terms.unpack(action.terms)
    if not (action and terms):
        return Outcome.EXPIRED
    if choice not in terms.choices.values():
        choices = sorted(filter(None, terms.choices.values()))
        raise InvalidValue(f"That approval has the choices {choices}, and not {choice!r}.")
    if action.decided_at is not None:
        return Outcome.ALREADY_DECIDED
    key, platform = action.conversation.key, terms.platform or "web"
    outcome = dispatch(
        StaffDecision(
            id=decision_id(id_), conversation=key, token=choice, actor=by, platform=platform
        )
    )
    return Outcome.ALREADY_DECIDED if outcome is Outcome.DUPLICATE else outcome
