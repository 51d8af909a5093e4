"""Writes transcript entries. A rerun's entries replace those of the earlier attempts."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property, partial
from itertools import islice
from typing import Any

from chat_state.runtime.effects.base import Context, Effect
from chat_state.runtime.effects.late_answers import with_late_answers
from chat_state.runtime.effects.log import Record
from chat_state.runtime.events import kind_of
from chat_state.runtime.events.fields import check_text, label
from chat_state.runtime.events.message import original_id
from chat_state.runtime.events.payload import Payload
from chat_state.stores.changes import change
from chat_state.stores.chat.transcripts import adding
from chat_state.stores.codec import dump, encode, load_json, readable
from chat_state.stores.ids import digest, is_entry_id
from chat_state.stores.records import Change, Conversation, Entry, EntryQuery, Snapshot

REPLY_VIEW = "chat_state_reply"
"""The key in an entry's data for the details of how a page shows the reply."""
AGENT_NOTE = "agent_run"
"""The key in an entry's data for an agent's note about its run."""
HAS_SUMMARY = "has_summary"
"""True in a note whose ``parts`` hold a summary of the conversation before it."""
IS_REMOVED = "is_removed"
"""True in the note of a failed turn's step, or of its click's data, that has lost its summary."""
STATE = "state"
"""The key in a note for an agent's state between turns. Like a summary, it may quote anything."""
STEPS = "steps"
"""The key in an agent's approval for the run so far. A note beside it says if it has a summary."""
ONLY_WORDS = "only_words"
"""True in a note whose messages have no call and no result, and so go when their reply does."""
IS_REPLACED = "is_replaced"
"""True in a turn's newest note if an edit or a Regenerate has replaced that turn's answer."""
IS_STOPPED = "is_stopped"
"""True in the data of a message, or in how a reply is shown, if a Stop has ended its turn."""
_LASTING = "lasting entry"
# In an agent's note: the approval that it asks for, and why its calls have no result.
_ABOUT_CALLS = ("asked", "unanswered")
_MOST_SEARCHED = 2000
_NO_FEEDBACK = {"score": None, "comment": "", "rated_at": None}
_HANDLER_FIELDS = ("role", "text", "data", "summary_in")


def message_step(turn_id: str) -> str:
    """Return the step id of the entry with a turn's message: the first that ``identify`` gives."""
    return digest(turn_id, "", Entries.kind, "0")


def message_ref(conversation: Conversation, platform: str, message_id: str) -> str:
    """Return the reference by which edits find the entries of a message and its regenerations."""
    return message_step(conversation.turn_id(platform, original_id(message_id)))


def note_in(data: object) -> dict[str, Any]:
    """An agent's note in an entry's or an approval's data. Empty if there is none."""
    note = data.get(AGENT_NOTE) if isinstance(data, dict) else None
    return note if isinstance(note, dict) else {}


def reply_view_in(data: object) -> dict[str, Any]:
    """How a page shows the reply, from an entry's data. Empty if that does not say."""
    return (data.get(REPLY_VIEW) if isinstance(data, dict) else None) or {}


def has_summary(data: object) -> bool:
    return bool(note_in(data).get(HAS_SUMMARY))


def is_removed(data: object) -> bool:
    return bool(note_in(data).get(IS_REMOVED))


class Entries(Effect[Entry]):
    """Appends transcript entries, which a rerun matches by their order.

    Nothing is kept if the channel has no transcripts.
    """

    kind = "entry"

    def __init__(self, context: Context, payload: Payload | None = None) -> None:
        """``payload`` is that of the turn, if there is one."""
        super().__init__(context)
        # Someone whom ``identify_user`` gave no user leaves no entry. The site's own turns do.
        # So does a message for staff, who could not read it otherwise.
        is_for_staff = self._log.lease and kind_of(self._log.lease.turn).only_writes_entry
        is_by_person = payload and (payload.event.actor or not payload.is_from_the_site)
        needs_user = is_by_person and not is_for_staff
        self._is_kept = self._setup.rules.keeps_transcripts and bool(
            self._speaker.user_id or not needs_user
        )
        self._added = 0
        self._last_order: list[int] = []
        """The ``order`` of the newest entry that this attempt has appended or skipped."""
        self._unposted: Entry | None = None
        """The last entry that this attempt appended, if it has data, as an agent's answer does."""

    def append(self, text: str, role: str, data: Any = None) -> None:
        if entry := self._entry(text, role, data):
            self.perform(entry)
            self._unposted = entry if entry.data and role != "tool" else None

    def append_after_others(self, text: str, read_data: Callable[[], Any]) -> None:
        """Append an answer whose data builds on other turns' answers, which ``read_data`` reads.

        Where turns overlap, the write goes through the head. Of two at once, one reads again.
        """
        if not (self._setup.rules.mode.overlaps and self._is_kept):
            return self.append(text, "assistant", read_data())
        call = self._log.current(self._log.next_id(self.kind))
        if earlier := self._log.unreached.get(call):
            if call not in self._stored:  # As in ``is_same``, it must not come back.
                self._unposted = self._entry(text, "assistant", read_data())
                return self.mark_done(earlier)
            self.undo(earlier)
        record, rules = self._log.record(self.kind, self._log.current(call)), self._setup.rules

        def transition(snapshot: Snapshot) -> Change:
            self._unposted = entry = self._entry(text, "assistant", read_data())
            assert entry
            terms = rules.retention, rules.max_per_user, self._log.tenant
            return change(snapshot)._replace(other_writes=adding(self._own(entry, record), *terms))

        self._added += 1
        self._change_turns(transition, record)
        return self.mark_done(record)

    def append_reply(self, text: str, asked: object, shown: Any = None) -> None:
        """Append a posted reply, unless an agent has just appended it.

        The agent's entry may have the posted ``text``, or the content that was ``asked`` for.
        ``shown`` says how a page shows the reply, and goes into the data of whichever entry has it.
        """
        unposted = self._unposted
        if shown and shown.get("author"):
            self.append(text, "operator", {REPLY_VIEW: shown})
        elif not (unposted and unposted.text in (text, asked)):
            self.append(text, "assistant", shown and {REPLY_VIEW: shown})
        elif shown:
            self._add_data(unposted, {REPLY_VIEW: shown})
        self._unposted = None

    def message_entry(self, payload: Payload) -> Entry | None:
        """The entry with an event's message. None if the transcript keeps nothing of it."""
        is_shown = self._is_kept and self._setup.shows_transcript(self._conversation.key)
        details = payload.details() if is_shown or payload.has_files else None
        has_content = details or payload.words.strip()
        if not (has_content and (entry := self._entry(payload.words, "user", details))):
            return None
        event = payload.event
        return entry._replace(message_ref=message_ref(self._conversation, event.platform, event.id))

    def append_message(self, payload: Payload) -> None:
        """Append the entry with the turn's own message."""
        if entry := self.message_entry(payload):
            self.perform(entry)
        elif payload.is_edited:
            self.skip_message()

    def append_merged_message(self, payload: Payload, turn_id: str) -> None:
        """Append the message of a turn that was merged into this one, unless that turn did."""
        call = message_step(turn_id)
        if call not in self._log.stored_ids and (entry := self.message_entry(payload)):
            self._add(entry, self._log.record("merged entry", call))

    def mark_stopped(self) -> None:
        """Mark the entry of the turn's own message as stopped, for a Stop before any answer."""
        step = message_step(self._log.turn_id)
        entry = next((each for each in self._recent() if each.step_id == step), None)
        if entry and entry.data:
            self._update(entry, data=dump(load_json(entry.data) | {IS_STOPPED: True}))

    def skip_message(self) -> None:
        """Pass over the entry of the turn's own message, which is deleted or written already.

        The handler's entries are numbered after it.
        """
        self._log.forget(self._log.next_id(self.kind))

    def append_lasting(
        self, key: str, role: str, data: Any, text: str = "", needs: str = ""
    ) -> bool:
        """Append an entry that no rerun replaces or deletes. It is matched by ``key``.

        False if it ``needs`` another entry, by its id, that is gone.
        """
        call = digest(self._log.turn_id, _LASTING, key)
        if call in self._log.stored_ids:
            self._log.forget(call)
        elif entry := self._entry(text, role, data):
            if not self._add(entry, self._log.record(_LASTING, call), needs):
                return False
            self._added += 1
        return True

    def find_replaced(self, ids: Collection[str]) -> list[Entry]:
        """Return the entries that a message replaces, given the ids of entries and of turns.

        From a turn, only this user's entries count. Entries with tool calls are left out. So are
        this turn's entries, since it shares its public id with any turn that it has interrupted.
        """
        transcripts, turn_ids, own = self._storage.transcripts, {*ids}, self._log.turn_id
        found = self._log.read(
            lambda: [
                *transcripts.get(self._conversation, [*filter(is_entry_id, ids)]),
                *(e for e in self._recent() if turn_of(e) in turn_ids and e.turn_id != own),
            ]
        )
        words = (e for e in found if e.role != "tool" or _note_of(e).get(ONLY_WORDS))
        return [*{entry.id: entry for entry in words}.values()]

    def mark_replaced(self, ids: Collection[str], replaced: Sequence[Entry]) -> None:
        """Mark the newest note that stays of each turn with these ids, or with these entries.

        The mark outlasts the new message, which may be replaced in its turn.
        """
        turn_ids, leaving = {*ids, *map(turn_of, replaced)} - {""}, {e.id for e in replaced}
        own = self._log.read(lambda: [e for e in self._recent() if turn_of(e) in turn_ids])
        staying = (e for e in reversed(own) if e.role == "tool" and e.id not in leaving)
        for entry in {turn_of(e): e for e in staying if _note_of(e)}.values():
            data = load_json(entry.data)
            data[AGENT_NOTE][IS_REPLACED] = True
            self.replace_data(entry, data)

    def remove_replaced(self, entries: Sequence[Entry]) -> None:
        """Remove these entries from the transcript.

        An entry that tells an agent what became of its calls is reduced to that, and becomes a
        tool's entry.
        """
        kept = set()
        for entry in entries:
            if not (note := _note_of(entry)).keys().isdisjoint(_ABOUT_CALLS):
                left = {key: note[key] for key in ("run", *_ABOUT_CALLS) if key in note}
                blank = {"role": "tool", "text": "", "summary_in": ""} | _NO_FEEDBACK
                if self._update(entry, data=dump({AGENT_NOTE: left}), **blank):
                    kept.add(entry.id)
        self._remove(*(entry for entry in entries if entry.id not in kept))

    def replace_data(self, entry: Entry, data: Any) -> None:
        """Replace the data of an entry, whichever turn wrote it. No rerun undoes this."""
        self._update(entry, data=dump(data))

    def _remove(self, *entries: Entry, record: Record | None = None) -> None:
        self._log.write(lambda fence: self._storage.transcripts.remove(fence, *entries), record)

    def _add_data(self, like: Entry, more: dict[str, Any]) -> None:
        """Add ``more`` to the data of this turn's stored entry that has the content of ``like``.

        An entry that has lost its summary meanwhile does not match, and is left as it is.
        """
        own = (entry for entry in self._recent() if entry.turn_id == self._log.turn_id)
        entry = next((entry for entry in own if _content(entry) == _content(like)), None)
        if entry and isinstance(data := load_json(entry.data), dict):
            self._update(entry, data=encode(data | more))

    def _update(self, entry: Entry, **fields: object) -> bool:
        return self._log.write(
            lambda fence: self._storage.transcripts.update(fence, entry, **fields), None
        )

    def _recent(self) -> Iterator[Entry]:
        """Return the user's recent entries in this conversation, newest first."""
        query = self._query()._replace(conversation=self._conversation)
        pages = self._storage.transcripts.find(query, 20)
        return islice(pages, _MOST_SEARCHED if self._is_kept else 0)

    def newest_first(
        self, count: int, *, across_conversations: bool, everyone: bool, with_later: bool = False
    ) -> Iterator[Entry]:
        """Return the entries that the turn sees, newest first, read ``count`` at a time.

        Entries that only earlier attempts have appended are left out. ``with_later`` adds those
        that other turns have appended since this one started.
        """
        if not (self._setup.rules.keeps_transcripts and (everyone or self._speaker.user_id)):
            return iter(())
        query = self._query()._replace(
            user_id=None if everyone else self._speaker.user_id,
            owner_ref="",
            conversation=None if across_conversations else self._conversation,
            turn_id="" if with_later else self._log.turn_id,
        )
        hidden = {record["call"] for record in self._log.unreached_of(self.kind, _LASTING)}
        found = self._storage.transcripts.find(query, count + len(hidden))
        if self._log.lease and self.has_late_answers and not with_later:
            everything = self._storage.transcripts.find(query._replace(turn_id=""), 20)
            recent = islice(everything, _MOST_SEARCHED)
            turn = self._log.lease.turn
            found = with_late_answers(turn, found, recent, lambda e: _note_of(e).get("run"))
        return (entry for entry in found if entry.step_id not in hidden) if hidden else found

    @property
    def has_late_answers(self) -> bool:
        """Whether ``newest_first`` may leave the order of time, as a failed turn is retried."""
        turn = self._log.lease and self._log.lease.turn
        is_retry_of_failed = turn and turn.attempt > 1 and turn.arrived_at
        return bool(is_retry_of_failed) and not self._setup.rules.mode.overlaps

    def of_earlier_attempts(self) -> list[Entry]:
        """Return the turn's entries as its earlier attempts have left them."""
        return [*self._stored.values()] if self._log.attempt > 1 else []

    def keeps_its_place(self, entry: Entry) -> bool:
        """Whether this attempt can still append an earlier attempt's entry where that stands."""
        earlier = self._log.unreached.get(entry.step_id)
        return bool(earlier and self._is_in_place(earlier))

    def append_at_end_from_now(self) -> None:
        """Have the next entries follow other turns', and not take earlier attempts' places."""
        self._last_order = [self._log.attempt, 0]  # Each order of an earlier attempt is lower.

    def identify(self, request: Entry) -> str:
        return self._log.next_id(self.kind)

    def is_same(self, request: Entry, earlier: Record) -> bool:
        # An entry that is not found has been capped or erased since, and must not come back.
        stored = self._stored.get(earlier["call"])
        return not stored or (self._is_in_place(earlier) and _content(stored) == _content(request))

    def apply(self, request: Entry, call: str) -> Record:
        earlier = self._log.unreached.get(call)
        if earlier and self._is_in_place(earlier):
            self._update(
                self._stored[call], **{name: getattr(request, name) for name in _HANDLER_FIELDS}
            )
            return earlier
        if earlier:
            self.undo(earlier)
        self._added += 1
        self._add(request, record := self._log.record(self.kind, self._log.current(call)))
        return record

    def mark_done(self, record: Record) -> None:
        super().mark_done(record)
        self._last_order = max(self._last_order, record["order"])

    def undo(self, record: Record) -> None:
        if stored := self._stored.get(record["call"]):
            self._remove(stored, record=self._log.withdraw(record))

    def _is_in_place(self, earlier: Record) -> bool:
        """Whether an earlier entry comes after all of this attempt's, in any ``once`` step."""
        return bool(earlier["order"] >= self._last_order)

    def _entry(self, text: str, role: str, data: Any) -> Entry | None:
        user_id, actor, platform, *_ = self._speaker
        if not self._is_kept:
            return None
        encode(text := check_text(text))
        return Entry(
            self._conversation,
            user_id or "",
            self._conversation.owner_ref(user_id),
            label(role, "role"),
            platform or "web",
            text,
            actor=actor or "",
            data="" if data is None else encode(data),
            summary_in=self._conversation.id if has_summary(data) else "",
        )

    def _add(self, entry: Entry, record: Record, needs: str = "") -> bool:
        entry = self._own(entry, record)
        rules, append = self._setup.rules, self._storage.transcripts.append
        terms = rules.retention, rules.max_per_user, needs, self._log.tenant
        return self._log.write(lambda fence: append(fence, entry, *terms), record)

    def _own(self, entry: Entry, record: Record) -> Entry:
        """Return the entry as the turn's, and this step's."""
        if not (lease := self._log.lease):
            return entry
        turn = lease.turn
        return entry._replace(turn_id=turn.id, first_turn_id=turn.first_id, step_id=record["call"])

    def _query(self) -> EntryQuery:
        scope, retention = self._conversation.in_scope, self._setup.rules.retention
        user_id, turn_id = self._speaker.user_id, self._log.turn_id
        owner_ref = self._conversation.owner_ref(user_id)
        return EntryQuery(scope, user_id, None, retention, turn_id=turn_id, owner_ref=owner_ref)

    @cached_property
    def _stored(self) -> dict[str, Entry]:
        """The turn's stored entries, by step id. It sees no later ones, so they are the newest."""
        kinds = (record["step_kind"] for record in self._log.earlier)
        own = sum(kind in (self.kind, _LASTING) for kind in kinds) + self._added
        find = partial(self._storage.transcripts.find, self._query(), own)
        return self._log.read(lambda: {entry.step_id: entry for entry in islice(find(), own)})


def turn_of(entry: Entry) -> str:
    """The public id of the turn that wrote the entry."""
    return entry.first_turn_id or entry.turn_id


def _note_of(entry: Entry) -> dict[str, Any]:
    return note_in(load_json(entry.data) if entry.data else None)


def _content(entry: Entry) -> tuple[str, str, str]:
    """Return an entry's role, text and data as the handler gave them, without what a reply adds."""
    data = load_json(entry.data) if entry.data else None
    if isinstance(data, dict) and REPLY_VIEW in data:
        data = {key: value for key, value in data.items() if key != REPLY_VIEW} or None
    return entry.role, readable(entry.text), dump(data)
