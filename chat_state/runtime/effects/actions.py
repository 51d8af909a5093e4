"""Callbacks and approvals. A token never changes its meaning, so other terms get other tokens.

If a rerun makes an approval with new terms, it becomes a sibling of the one that an earlier attempt
made at that point. Siblings share one decision.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from chat_state.exceptions import InvalidValue
from chat_state.process.waiting import Mutex
from chat_state.runtime.effects.base import Context, Effect
from chat_state.runtime.effects.entries import has_summary
from chat_state.runtime.effects.log import Record
from chat_state.runtime.events import decisions
from chat_state.runtime.events.click import ClickPayload
from chat_state.runtime.events.terms import Allowed, Terms, check_allowed, with_terms
from chat_state.stores import tokens
from chat_state.stores.arguments import check_key
from chat_state.stores.changes import change
from chat_state.stores.codec import decode, dump, encode
from chat_state.stores.ids import digest
from chat_state.stores.records import Change, Snapshot, StoredAction

# A callback's button can be posted again and again.
_MAX_POSTS = 50


class NewAction(NamedTuple):
    name: str
    terms: Terms
    tokens: dict[str | None, str]
    meaning: str


class _Earlier(NamedTuple):
    record: Record
    action: StoredAction
    terms: Terms
    meaning: str


class Actions(Effect[NewAction]):
    """Creates callbacks and approvals. A rerun matches them by their terms, in any order."""

    kind = "action"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._mutex = Mutex()
        self.made: dict[str, str] = {}
        """The names of this attempt's actions, by their ids."""
        self._followed: set[str] = set()
        self._has_siblings = any(record.get("follows") for record in self._log.earlier)

    def add(
        self,
        name: str,
        data: Any,
        choices: Sequence[str | None],
        allowed: Allowed,
        *,
        anywhere: bool = False,
    ) -> list[str]:
        """Create an action, and return a token for each choice. A callback's one choice is None."""
        encode(data)
        if allowed == "staff" and None in choices:
            raise InvalidValue("allowed='staff' is for an approval. Staff cannot press a callback.")
        user_id, actor, platform, default_allowed, context, asks_staff = self._speaker
        allowed = "staff" if allowed is None and asks_staff and None not in choices else allowed
        minted = dict(zip(choices, tokens.mint(len(choices)), strict=True))
        terms = Terms(
            data,
            {digest(token): choice for choice, token in minted.items()},
            check_allowed(allowed, default_allowed),
            platform,
            anywhere=anywhere,
            user_id=user_id,
            actor=actor,
            context=context,
            tenant=self._log.tenant,
            is_for_staff=allowed == "staff",
            turn=self._log.public_id,
        )
        name = check_key(name, "An action's name")
        with self._mutex:
            record = self.perform(NewAction(name, terms, minted, terms.meaning(name)))
            assert record
            if None not in choices:
                self._settle_siblings(record)
        by_choice = dict(record["tokens"])
        return [by_choice[choice] for choice in choices]

    def id_of(self, token: str) -> str:
        return tokens.action_id(self._setup.store.key_prefix, token)

    def identify(self, request: NewAction) -> str:
        return self._log.next_id(f"action {request.meaning}")

    def apply(self, request: NewAction, call: str) -> Record:
        # The same terms can be recorded under another id, as by an interrupted turn.
        for record, _, terms, meaning in self._unreached():
            if meaning == request.meaning:
                pairs = [(terms.choices[digest(token)], token) for _, token in record["tokens"]]
                return record | {"tokens": pairs}
        record = self._log.record(
            self.kind,
            call,
            name=request.name,
            tokens=list(request.tokens.items()),
            follows=None if None in request.tokens else self._predecessor(request.name),
        )
        user_ref = self._setup.scope.user_ref(self._speaker.user_id)
        action = StoredAction(
            self._conversation,
            self._id_in(record),
            request.name,
            request.terms.pack(),
            user_ref,
            summary_in=self._conversation.id if has_summary(request.terms.data) else "",
        )
        # The action's own user needs no record as an allowed actor: their erasure finds the action
        # anyway.
        others = {*(request.terms.allowed or ())} - {request.terms.actor if user_ref else None}
        add = partial(
            self._storage.actions.add,
            action=action,
            allowed=others,
            is_for_staff=request.terms.is_for_staff,
        )
        self._log.write(partial(add, ttl=self._setup.rules.action_retention), record)
        return record

    def mark_done(self, record: Record) -> None:
        super().mark_done(record)
        self.made[self._id_in(record)] = record.get("name", "")

    # Where its buttons are

    def for_staff(self, given: Sequence[str]) -> set[str]:
        """Return those of these tokens whose approvals staff decide."""
        read = partial(self._storage.actions.with_clock, [*{*map(self.id_of, given)}])
        terms = {action.id: Terms.unpack(action.terms) for action in self._log.read(read)[1]}
        return {t for t in given if (own := terms.get(self.id_of(t))) and own.is_for_staff}

    def note_post(self, action_id: str, post: Any) -> None:
        """Record in an action's terms that this posted message shows its buttons.

        The action may be another conversation's. The write then goes through that one's head.
        """

        def decide(snapshot: Snapshot) -> tuple[None, Change | None]:
            terms = snapshot.action and Terms.unpack(snapshot.action.terms)
            if not (snapshot.action and terms) or decode(dump(post)) in terms.posts:
                return None, None
            noted = with_terms(snapshot.action, posts=[*terms.posts, post][-_MAX_POSTS:])
            return None, change(snapshot, actions=[noted])

        action, transact = self.load(action_id), self._storage.turns.transact
        if action and action.conversation.scope == self._conversation.scope:
            self._log.read(partial(transact, action.conversation, decide, action_id=action_id))

    def posts(self, decided: ClickPayload) -> list[Any]:
        """Return the messages that ``note_post`` recorded for the approval and its siblings."""
        action = self.load(decided.id_of_action(self._setup.store.key_prefix))
        group = [action, *self._siblings_of(action)] if action else []
        return [post for each in group if (t := Terms.unpack(each.terms)) for post in t.posts]

    # Siblings

    def _predecessor(self, name: str) -> str | None:
        """Return the id of the approval that a new one with this name stands in for, if any.

        That is the first with the name that only earlier attempts made, in the same ``once`` step.
        """
        for record, action, terms, _ in self._unreached():
            is_same_call = action.name == name and tuple(record["within"]) == self._log.within
            is_taken = action.id in self._followed or not self.made.keys().isdisjoint(
                terms.siblings
            )
            if is_same_call and not is_taken and terms.is_approval:
                self._followed |= {action.id, *terms.siblings}
                return action.id
        return None

    def _settle_siblings(self, record: Record) -> None:
        """Make an approval a sibling of its predecessor.

        Each attempt does this again, since the last may have died first. If this attempt turns out
        to make the predecessor too, they are two separate calls, and stop being siblings.
        """
        action_id, follows = self._id_in(record), record.get("follows")
        action = self.load(action_id) if self._has_siblings else None
        siblings = self._siblings_of(action) if action else []
        if others := [each.id for each in siblings if each.id in self.made]:
            self._change_turns(self._leave_siblings, None, action_id=action_id)
            if len(siblings) == 1:
                self._join(others[0], self._predecessor(self.made[others[0]]))
        elif follows not in self.made:
            self._join(action_id, follows)

    def _join(self, action_id: str, predecessor: str | None) -> None:
        def transition(snapshot: Snapshot) -> Change | None:
            pair = [*filter(None, (snapshot.action, self.load(predecessor or "")))]
            group = {a.id: a for each in pair for a in (each, *self._siblings_of(each))}
            return change(snapshot, actions=decisions.grouped([*group.values()])) if pair else None

        if predecessor:
            self._has_siblings = True
            self._followed.add(predecessor)
            self._change_turns(transition, None, action_id=action_id)

    def _leave_siblings(self, snapshot: Snapshot) -> Change | None:
        if (action := snapshot.action) is None:
            return None
        parts = ([action], self._siblings_of(action))
        return change(snapshot, actions=[a for part in parts for a in decisions.grouped(part)])

    def _unreached(self) -> Iterator[_Earlier]:
        return (each for each in self._earlier if each.record["call"] in self._log.unreached)

    @cached_property
    def _earlier(self) -> list[_Earlier]:
        return [
            _Earlier(record, action, terms, terms.meaning(action.name))
            for record in self._log.unreached_of(self.kind)
            if (action := self.load(self._id_in(record))) and (terms := Terms.unpack(action.terms))
        ]

    def _id_in(self, record: Record) -> str:
        return self.id_of(record["tokens"][0][1])

    def load(self, action_id: str) -> StoredAction | None:
        return self._log.read(partial(self._storage.actions.get, action_id))

    def _siblings_of(self, action: StoredAction) -> list[StoredAction]:
        return self._log.read(partial(decisions.siblings_of, self._storage.turns, action))


class Revocations(Effect[str]):
    """Revokes actions by their tokens.

    This is never undone: the user may have been told that the request is withdrawn.
    """

    kind = "revoke"

    def identify(self, request: str) -> str:
        return self._log.next_id(f"revoke {self._action_id(request)}")

    def apply(self, request: str, call: str) -> Record | None:
        def transition(snapshot: Snapshot) -> Change | None:
            terms = snapshot.action and Terms.unpack(snapshot.action.terms)
            is_its_token = terms and digest(request) in terms.choices
            return decisions.revoke(self._storage.turns, snapshot) if is_its_token else None

        record = self._log.record(self.kind, call)
        is_revoked = self._change_turns(transition, record, action_id=self._action_id(request))
        return record if is_revoked else None

    def _action_id(self, token: str) -> str:
        return tokens.action_id(self._setup.store.key_prefix, token)
