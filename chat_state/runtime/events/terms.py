"""What the tokens of a callback or an approval mean, and who may use them."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from chat_state.exceptions import InvalidValue
from chat_state.runtime.events.fields import identifier
from chat_state.stores import damage
from chat_state.stores.arguments import check_key
from chat_state.stores.codec import dump, known_fields, load_json
from chat_state.stores.ids import digest
from chat_state.stores.records import StoredAction

Allowed: TypeAlias = Iterable[str] | Literal["anyone", "staff"] | None


class Terms(NamedTuple):
    """The content of a ``StoredAction``."""

    data: Any
    choices: dict[str, str | None]
    """The choice for the digest of each token. A callback has one token, whose choice is None."""
    allowed: list[str] | None
    platform: str | None
    anywhere: bool = False
    times_out: bool = False
    user_id: str | None = None
    """The user whose turn made the action."""
    actor: str | None = None
    siblings: Sequence[str] = ()
    """The ids of the approvals that other attempts made for its call. They share one decision."""
    superseded: bool = False
    """Whether that decision was made on one of its siblings."""
    posts: Sequence[Any] = ()
    """The messages that show its buttons."""
    context: Any = None
    """The context of the turn that made the action. ``tenant`` is that turn's too."""
    tenant: str = ""
    is_for_staff: bool = False
    turn: str = ""
    """The public id of the turn that made the action. Empty outside a turn, and before 0.4.0."""
    denied_calls: Sequence[str] = ()
    """If it was approved in part: the ids, as a page has them, of the calls that were denied."""

    @property
    def is_approval(self) -> bool:
        """False for a callback, whose token has no choice."""
        return None not in self.choices.values()

    def meaning(self, name: str) -> str:
        """Return a digest of the name and the terms, by which a rerun recognises an action.

        It ignores the order of keys, choices and actors, which a set or a model's JSON may vary.
        """
        allowed = self.allowed and sorted(set(self.allowed))
        choices = sorted(choice or "" for choice in self.choices.values())
        return digest(
            json.dumps([name, self.data, choices, allowed, self.anywhere], sort_keys=True)
        )

    def pack(self) -> str:
        return dump(self._asdict())

    @classmethod
    def unpack(cls, text: str) -> "Terms | None":
        """Read stored terms, or return None if they are damaged."""
        with damage.passing_over("The terms of an action"):
            return cls(**known_fields(cls._fields, load_json(text)))
        return None


def with_terms(action: StoredAction, **terms: Any) -> StoredAction:
    """The action with these terms replaced."""
    return action._replace(terms=dump(load_json(action.terms) | terms))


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
    if allowed == "staff":
        return []
    if allowed is None:
        if own_actor is None:
            raise InvalidValue("With no actor to default to, allowed must be a list or 'anyone'.")
        return [own_actor]
    if isinstance(allowed, str | bytes) or not isinstance(allowed, Iterable):
        raise InvalidValue(
            "allowed must be a list of actors, 'anyone' or 'staff'. Write one as ['U1']."
        )
    if not (actors := [identifier(actor, "An allowed actor") for actor in allowed]):
        raise InvalidValue("allowed is empty, so nobody could ever click.")
    return actors
