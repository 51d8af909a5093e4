"""Callbacks and approvals: their terms, and who may click."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, TypeAlias

from chat_state.exceptions import InvalidValue
from chat_state.runtime.events import Click, Outcome, identifier
from chat_state.runtime.payloads import known_fields
from chat_state.stores import damage
from chat_state.stores.arguments import check_key
from chat_state.stores.codec import decode, dump
from chat_state.stores.ids import digest
from chat_state.stores.records import Snapshot, StoredAction

Allowed: TypeAlias = Iterable[str] | Literal["anyone"] | None


class Terms(NamedTuple):
    """What an action's tokens mean, and who may use them."""

    data: Any
    choices: dict[str, str | None]
    """By the digest of each token. A callback has one token, whose choice is None."""
    allowed: list[str] | None
    platform: str | None
    anywhere: bool = False
    times_out: bool = False
    user_id: str | None = None
    """Whose turn made it."""
    posted: Any = None
    """The message that shows its buttons, if a platform module has posted one."""

    def pack(self) -> str:
        """As JSON."""
        return dump(self._asdict())

    @classmethod
    def unpack(cls, text: str) -> "Terms | None":
        """From that JSON, unless it is damaged. Fields that a newer release added are left out."""
        with damage.passing_over("The terms of an action"):
            return cls(**known_fields(cls._fields, decode(text)))
        return None


def with_terms(action: StoredAction, **terms: Any) -> StoredAction:
    """The action with these terms replaced. Those that a newer release added stay."""
    return action._replace(terms=dump(decode(action.terms) | terms))


def check_choices(choices: Iterable[str]) -> list[str]:
    if isinstance(choices, str) or not isinstance(choices, Iterable):
        raise InvalidValue("choices must be a list of names, such as ['approve', 'deny'].")
    names = [check_key(choice, "A choice") for choice in choices]
    if not names or len(set(names)) < len(names):
        raise InvalidValue("choices must hold at least one name, and none twice.")
    return names


def check_allowed(allowed: Allowed, own_actor: str | None) -> list[str] | None:
    """The actors who may click, or None for anyone."""
    if allowed == "anyone":
        return None
    if allowed is None:
        if own_actor is None:
            raise InvalidValue("With no actor to default to, allowed must be a list or 'anyone'.")
        return [own_actor]
    if isinstance(allowed, str | bytes) or not isinstance(allowed, Iterable):
        raise InvalidValue("allowed must be a list of actors, or 'anyone'. Write one as ['U1'].")
    if not (actors := [identifier(actor, "An allowed actor") for actor in allowed]):
        raise InvalidValue("allowed is empty, so nobody could ever click.")
    return actors


def timeout_id(action_id: str) -> str:
    """The id of the timer that ends this approval."""
    return digest(action_id, "timeout")


def open_action(snapshot: Snapshot) -> StoredAction | None:
    """The snapshot's action, if it is this conversation's, and can still be clicked."""
    action = snapshot.action
    if action is None or action.conversation.id != snapshot.conversation.id:
        return None
    return action if action.decided_at is None and action.expires_at > snapshot.clock else None


def decided(action: StoredAction, now: float, retention: float) -> StoredAction:
    """The action, decided now and so far by nobody."""
    return action._replace(decided_at=now, expires_at=now + retention)


def judge(snapshot: Snapshot, click: Click) -> Outcome | tuple[StoredAction, Terms, str | None]:
    """Why this click is refused, or else its action and its choice."""
    action = snapshot.action
    if action is None or action.expires_at <= snapshot.clock:
        return Outcome.EXPIRED
    terms, token = Terms.unpack(action.terms), digest(click.token)
    if terms is None or token not in terms.choices:
        return Outcome.EXPIRED
    is_in_reach = terms.anywhere or click.may_be_in(action.conversation.key)
    if action.conversation.scope != snapshot.conversation.scope or not is_in_reach:
        return Outcome.FORBIDDEN
    on_platform = terms.platform in (None, click.platform)
    if terms.allowed is not None and not (on_platform and click.actor in terms.allowed):
        return Outcome.FORBIDDEN
    if action.decided_at is not None:
        return Outcome.ALREADY_DECIDED
    return action, terms, terms.choices[token]
