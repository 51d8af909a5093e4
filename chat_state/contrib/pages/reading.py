"""Reads a conversation from the store: its transcript, its unfinished turns and their chunks."""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import takewhile
from typing import Any, NamedTuple

from chat_state.contrib.agents.notes import note_of, results_in
from chat_state.contrib.pages.approvals import ApprovalReader
from chat_state.contrib.pages.failed_calls import FailedCalls
from chat_state.contrib.pages.queued import Queued, queued_messages
from chat_state.contrib.pages.view import (
    AgentQuestion,
    BotMessage,
    Item,
    Progress,
    State,
    UserMessage,
    View,
)
from chat_state.runtime import events
from chat_state.runtime.chats import SPOKEN_ROLES
from chat_state.runtime.effects.entries import IS_STOPPED, reply_view_in
from chat_state.runtime.engine import transitions
from chat_state.runtime.events.click import ClickPayload
from chat_state.runtime.events.message import MESSAGE, files_in, original_id
from chat_state.runtime.parts import CallState
from chat_state.runtime.replies.chunks import StoredDraft
from chat_state.runtime.replies.content import Draft
from chat_state.runtime.setup import Setup
from chat_state.runtime.transcripts import public
from chat_state.stores.ids import digest
from chat_state.stores.records import Conversation, Entry, EntryQuery, Turn

_LAST_TURNS = 200
# How many of a turn's chunks are asked for in the first read, and in each further one.
_FIRST_CHUNKS, _LATER_CHUNKS = 20, 400


class Stored(NamedTuple):
    """What has been read of a conversation: everything but the drafts."""

    version: str
    view: View
    turns: list[Turn]
    """The unfinished turns, in their order."""


class ConversationReader:
    """Reads one conversation from the store repeatedly. What cannot change is read only once."""

    def __init__(self, setup: Setup, conversation: Conversation, count: int) -> None:
        self._setup, self._conversation, self._count = setup, conversation, count
        self._approvals = ApprovalReader(setup, conversation)
        self._failed_calls = FailedCalls(setup.turns)
        self.chunks: dict[str, StoredDraft] = {}
        """The stored draft of each turn that has begun, by the turn's id."""

    def read(self, version: str) -> Stored:
        """Read the conversation.

        The result is consistent if the head has this ``version`` both before and afterwards.
        """
        turns = self._setup.turns.unfinished(self._conversation) if version else []
        self._read_chunks(turns)
        entries, notes = self._entries()
        under_way = {turn.public_id for turn in turns}
        stored = [_item(entry, under_way) for entry in reversed(entries[: self._count])]
        items = self._approvals.added_to([item for item in stored if item])
        queued = queued_messages(self._setup, self._conversation, turns)
        replaced = {id_ for _, message in queued for id_ in message.replaces}
        kept = [item for item in items if replaced.isdisjoint((item.turn, item.entry_id))]
        items = _with_waiting(kept, queued)
        asked = [(a, i.turn) for i in items if isinstance(i, BotMessage) for a in i.approvals]
        # What staff decide can come much later, so its reply is an answer of its own.
        follows = {approval.turn: asker for approval, asker in asked if not approval.is_for_staff}
        recent = dict.fromkeys([*dict.fromkeys(item.turn for item in items)][-_LAST_TURNS:])
        decisions = (approval.turn for approval, asker in asked if asker in recent)
        failed = self._failed([*recent, *decisions], turns)
        earlier = self._replies_since_failure(entries[self._count :], failed)
        items = self._failed_calls.added_to(items, entries, failed, earlier)
        of_staff = {approval.turn for approval, _ in asked if approval.is_for_staff}
        follows |= {transitions.report_id(t): t.public_id for t in failed if t.id not in of_staff}
        # A page follows the first that is under way, which must not be a turn of staff's.
        answers_first = sorted(turns, key=lambda turn: not events.kind_of(turn).has_users_handler)
        progress = {turn.public_id: _progress(turn) for turn in (*failed, *answers_first)}
        for turn, message in queued:
            own = progress[turn.public_id]
            progress[turn.public_id] = own._replace(replaces=own.replaces + message.replaces)
        has_earlier, is_with_staff = len(entries) > self._count, self._is_with_staff(items, turns)
        ended = _ended_calls(notes, {approval.turn for approval, _ in asked})
        view = View(items, progress, follows, has_earlier, is_with_staff, ended)
        return Stored(version, view, turns)

    def _is_with_staff(self, items: list[Item], turns: list[Turn]) -> bool:
        if not items or any(events.kind_of(turn).is_message for turn in turns):
            return False
        has_person = any(isinstance(each, BotMessage) and each.draft.author for each in items)
        if isinstance(last := items[-1], BotMessage) and not (last.is_stopped or has_person):
            return False
        chat = self._setup.storage.chats.get(self._conversation.id)
        return bool(chat and chat.assignee)

    def _read_chunks(self, turns: list[Turn]) -> None:
        begun = {turn.id: turn.attempt for turn in turns if turn.attempt}
        known = {id_: each for id_, each in self.chunks.items() if each.attempt == begun.get(id_)}
        self.chunks = {id_: known.get(id_) or self._all_chunks(id_, begun[id_]) for id_ in begun}

    def _all_chunks(self, turn_id: str, attempt: int) -> StoredDraft:
        """Read all chunks of an attempt. Reading by id leaves out those of other attempts."""
        chunks, count = StoredDraft(turn_id, attempt), _FIRST_CHUNKS
        while True:
            wanted, end = [*map(chunks.chunk_id, range(count))], chunks.number + count
            chunks = chunks.read_on(self._setup.turns.news([], wanted))
            if chunks.number < end:
                return chunks
            count = _LATER_CHUNKS

    def _entries(self) -> tuple[list[Entry], list[Entry]]:
        """Return the entries that people read, and the others among them, newest first.

        There is one more of the former than is shown.
        """
        spoken: list[Entry] = []
        others: list[Entry] = []
        for entry in self._newest_first():
            (spoken if entry.role in SPOKEN_ROLES else others).append(entry)
            if len(spoken) > self._count:
                break
        return spoken, others

    def _newest_first(self) -> Iterator[Entry]:
        setup = self._setup
        query = EntryQuery(setup.scope, None, self._conversation, setup.rules.retention)
        return setup.storage.transcripts.find(query, self._count + 1)

    def _replies_since_failure(self, not_shown: list[Entry], failed: list[Turn]) -> set[str]:
        """Return the ids of the whole replies since a failed turn that began before the page."""
        since = min((turn.arrival for turn in failed), default=math.inf)
        if not any(entry.created_at >= since for entry in not_shown):
            return set()
        recent = takewhile(lambda entry: entry.created_at >= since, self._newest_first())
        return {view["id"] for entry in recent if (view := reply_view_in(public(entry).data))}

    def _failed(self, public_ids: list[str], queue: list[Turn]) -> list[Turn]:
        """Return the failed turns that have these public ids.

        A turn that has taken over from another is found through the one whose id it goes by.
        """
        queued = {id_ for turn in queue for id_ in (turn.id, *turn.merged.split())}
        others = [id_ for id_ in dict.fromkeys(public_ids[::-1]) if id_ not in queued]
        found = self._setup.turns.find(others)
        theirs = {turn.user_ref for turn in found if turn.status == "merged"}
        found += (turn for ref in theirs for turn in self._setup.turns.of_user(ref))
        return [t for t in found if t.status == "failed" and t.conversation == self._conversation]


def _ended_calls(notes: Iterable[Entry], turn_ids: set[str]) -> dict[str, CallState]:
    """Return how each call has ended whose result an agent has noted in one of these turns."""
    return {
        id_: "denied" if result.is_denied else "failed" if result.has_failed else "done"
        for entry in notes
        if entry.turn_id in turn_ids
        for id_, result in results_in(note_of(public(entry))).items()
    }


def _progress(turn: Turn) -> Progress:
    states: dict[str, State] = {"running": "running", "failed": "failed"}
    state = states.get(turn.status, "retrying" if turn.failures or turn.outage_tries else "waiting")
    awaits_service = state == "retrying" and (turn.awaits_outage or not turn.failures)
    is_click = turn.kind == ClickPayload.kind
    return Progress(state, turn.attempt, events.can_be_stopped(turn), is_click, awaits_service)


def _item(stored: Entry, under_way: set[str]) -> Item | None:
    entry = public(stored)
    data = entry.data if isinstance(entry.data, dict) else {}
    id_ = stored.step_id or digest(str(stored.position), str(stored.created_at))
    turn = entry.turn_id or id_
    if entry.role == "user":
        details = data.get(MESSAGE)
        said = _user_message(details if isinstance(details, dict) else {}, entry.text, turn, id_)
        return said._replace(entry_id=entry.id, is_stopped=IS_STOPPED in data)
    note = note_of(entry)
    question = (
        AgentQuestion(note["asked"], tuple(note.get("tools", ()))) if "asked" in note else None
    )
    reply = BotMessage(
        id_, Draft(entry.text), turn, question=question, entry_id=entry.id, score=entry.score
    )
    if shown := reply_view_in(data):
        return reply._replace(
            id=shown["id"],
            draft=Draft.read(shown | {"text": entry.text}),
            is_stopped=IS_STOPPED in shown,
            was_interrupted=bool(stored.first_turn_id),
        )
    # What an unfinished turn has appended may be about to be posted, and is its draft until then.
    return reply if entry.text and turn not in under_way else None


def _user_message(details: Mapping[str, Any], text: str, turn: str, id_: str = "") -> UserMessage:
    return UserMessage(
        original_id(str(details.get("id", id_))), text, files_in({MESSAGE: details}), turn
    )


def _with_waiting(items: list[Item], queued: Iterable[tuple[Turn, Queued]]) -> list[Item]:
    """Return the items, followed by the queued messages that have no entry yet.

    A queued message that has an entry is updated, since it may belong to another turn by then.
    """
    waiting = {
        said.id: said
        for turn, message in queued
        if message.details
        for said in [_user_message(message.details, message.text, turn.public_id)]
    }
    known = [
        waiting.pop(item.id, item)._replace(entry_id=item.entry_id)
        if isinstance(item, UserMessage)
        else item
        for item in items
    ]
    return [*known, *waiting.values()]
