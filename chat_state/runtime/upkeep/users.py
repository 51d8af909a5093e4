"""One user's transcripts, stored turns and actions: export and erasure."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

from chat_state.process.callers import Caller, run_blocking
from chat_state.runtime.effects.log import read_step
from chat_state.runtime.engine import dependents, recovery, transitions
from chat_state.runtime.events.decisions import has_timed_out
from chat_state.runtime.events.fields import identifier
from chat_state.runtime.events.terms import Terms, with_terms
from chat_state.runtime.setup import Setup
from chat_state.runtime.transcripts import public
from chat_state.runtime.upkeep.operations import change_turn
from chat_state.stores import StateStore, damage
from chat_state.stores.changes import change
from chat_state.stores.codec import decode, dump, load_json
from chat_state.stores.records import (
    Change,
    Conversation,
    EntryQuery,
    Scope,
    Snapshot,
    StoredAction,
    Turn,
    TurnContents,
)
from chat_state.stores.storage import Storage
from chat_state.stores.tokens import redact

Record = dict[str, Any]


def _iso(seconds: float | None) -> str | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC).isoformat()


class UserData(NamedTuple):
    """What one channel has stored about one user."""

    store: StateStore
    scope: Scope
    user_id: str
    setup: Setup | None = None
    """None if the channel was removed."""

    @classmethod
    def in_channel(cls, setup: Setup, user_id: str) -> "UserData":
        return cls(setup.store, setup.scope, identifier(user_id, "user_id"), setup)

    @classmethod
    def left_by(cls, store: StateStore, channel: str, user_id: str) -> "UserData":
        """In a channel that was removed, of which only the name is known."""
        return cls(store, Scope.of(store.key_prefix, channel), identifier(user_id, "user_id"))

    @property
    def _ref(self) -> str:
        return self.scope.user_ref(self.user_id)

    @property
    def _storage(self) -> Storage:
        self.store.storage.conversion.complete(self.scope)
        return self.store.storage

    def export(self) -> Record:
        sections = {name: list(records) for name, records in self.sections().items()}
        return {"channel": self.scope.channel, "user_id": self.user_id, **sections}

    def sections(self) -> dict[str, Iterator[Record]]:
        """The export's lists, each read as it is iterated."""
        return {"transcripts": self._entries(), "turns": self._turns(), "actions": self._actions()}

    def erase(self) -> dict[str, int]:
        return run_blocking(self.erase_and_proceed)

    async def erase_and_proceed(self, caller: Caller) -> dict[str, int]:
        """The same. Other people's turns that waited behind the user's then go on."""
        counts, conversations = await caller.store(self._erase)
        if self.setup:
            await recovery.proceed_all(self.setup, caller, conversations)
        return counts

    def _erase(self) -> tuple[dict[str, int], list[Conversation]]:
        storage = self._storage
        # While the records that tell their actors are there, so that this can be done again.
        disallowed = self._leave_allowed_lists()
        # Turns go first: that fences off a running one, which could otherwise write again.
        stored = list(storage.turns.of_user(self._ref))
        for turn in stored:  # Some go with another, as a merged message does.
            change_turn(storage.turns, turn.conversation, turn.id, self._erasing)
        actions = disallowed + storage.actions.erase(self._ref)
        entries = storage.transcripts.delete(self._ref)
        counts = {"transcripts": entries, "turns": len(stored), "actions": actions}
        return counts, [*{turn.conversation for turn in stored}]

    def _erasing(self, snapshot: Snapshot, turn: Turn) -> Change:
        """The turn of another user's approval stays, and loses only who decided it."""
        turns = self._storage.turns
        if turn.subject_ref not in ("", self._ref):
            payload = dependents.payload_of(turns, turn)
            if payload and self.scope.user_ref(payload.user_id) == turn.subject_ref:
                return transitions.disown(snapshot, turn, payload)
        return dependents.finish(turns, snapshot, turn)

    def _leave_allowed_lists(self) -> int:
        """Counts the actions that nothing else of the erasure will."""
        storage, changed = self._storage, set[str]()
        for platform, actor in self._actors():
            for action in storage.actions.containing(self.scope, dump(actor)):
                terms = Terms.unpack(action.terms)
                is_same_platform = terms and terms.platform in (None, platform)
                disallow = partial(_disallowing, actor)
                if is_same_platform and storage.turns.transact(
                    action.conversation, disallow, action_id=action.id
                ):
                    changed.add(action.id)
        changed -= {action.id for action in storage.actions.of_user(self._ref)}
        return len(changed)

    def _actors(self) -> set[tuple[str, str]]:
        """Each platform and actor that is known to be this user."""
        platform, _, actor = self.user_id.partition(":")
        found = {(platform, actor)}
        if self.setup is None or self.setup.identify_user:
            entries = self._storage.transcripts.find(EntryQuery(self.scope, self.user_id))
            found |= {(entry.platform, entry.actor) for entry in entries}
            turns = self._storage.turns
            own = (
                dependents.payload_of(turns, t)
                for t in turns.of_user(self._ref)
                if t.user_ref == self._ref
            )
            found |= {(each.event.platform, each.event.actor or "") for each in own if each}
        return {(platform, actor) for platform, actor in found if actor}

    def _entries(self) -> Iterator[Record]:
        retention = self.setup.rules.retention if self.setup else None
        query = EntryQuery(self.scope, self.user_id, None, retention, newest_first=False)
        for entry in map(public, self._storage.transcripts.find(query)):
            yield asdict(entry) | {
                "text": redact(entry.text),
                "data": _redacted(entry.data),
                "created_at": entry.created_at.isoformat(),
            }

    def _turns(self) -> Iterator[Record]:
        turns, now = self._storage.turns, self.store.now()
        for turn in turns.of_user(self._ref):
            if (contents := turns.contents(turn.id)) and not turn.is_expired(now):
                yield _turn(turn) | self._own_part_of_turn(turn, contents)

    def _own_part_of_turn(self, turn: Turn, contents: TurnContents) -> Record:
        record: Record = {}
        with damage.passing_over(f"Part of turn {turn.id}"):
            payload = _redacted(load_json(contents.payload))
            if turn.user_ref == self._ref:
                record["event"] = payload["event"]
            if turn.subject_ref == self._ref:
                record["action"] = payload["action"]
            # Not the traceback, nor the steps of a click on someone else's callback: they can
            # quote other people.
            if payload["user_id"] == self.user_id and turn.subject_ref in ("", self._ref):
                steps = (read_step(*step) for step in contents.steps.items())
                record["steps"] = [_redacted(step["result"]) for step in steps if "result" in step]
        return record

    def _actions(self) -> Iterator[Record]:
        for action in self._storage.actions.of_user(self._ref):
            record = _action(action)
            # To someone who only decided it, the data is another user's.
            if action.user_ref == self._ref and (terms := Terms.unpack(action.terms)):
                record["data"] = _redacted(terms.data)
            yield record


def _disallowing(actor: str, snapshot: Snapshot) -> tuple[bool, Change | None]:
    terms = snapshot.action and Terms.unpack(snapshot.action.terms)
    if not (snapshot.action and terms and actor in (allowed := terms.allowed or [])):
        return False, None
    left = [each for each in allowed if each != actor]
    return True, change(snapshot, actions=[with_terms(snapshot.action, allowed=left)])


def _redacted(value: Any) -> Any:
    return decode(redact(json.dumps(value)))


def _turn(turn: Turn) -> Record:
    return {
        "turn_id": turn.public_id,
        "conversation": turn.conversation.key,
        "status": turn.status,
        "queued_at": _iso(turn.queued_at),
    }


def _action(action: StoredAction) -> Record:
    return {
        "name": action.name,
        "conversation": action.conversation.key,
        "created_at": _iso(action.created_at),
        "expires_at": _iso(action.expires_at),
        "choice": action.choice or None,
        "decided_by": action.decided_by or None,
        "decided_at": _iso(action.decided_at),
        "timed_out": has_timed_out(action),
    }


def stream_export(user_id: str, by_channel: Iterable[UserData]) -> Iterator[str]:
    """One JSON document, a record at a time."""
    yield f'{{"user_id": {json.dumps(user_id)}, "channels": ['
    for number, data in enumerate(by_channel):
        yield f'{"," if number else ""}\n{{"channel": {json.dumps(data.scope.channel)}'
        for name, records in data.sections().items():
            yield f',\n"{name}": ['
            for index, record in enumerate(records):
                yield f"{',' if index else ''}\n  {json.dumps(record)}"
            yield "]"
        yield "}"
    yield "]}\n"
