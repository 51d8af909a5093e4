"""Timers. A turn keeps a backup of one that it replaces or removes, so that it can put it back.

A backup is a record of its own, under the user whose timer it was, so their erasure reaches it.
It goes when its turn ends, and when anyone else writes that timer.
"""

from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from django.conf import settings

from chat_state import telemetry
from chat_state.exceptions import InvalidValue
from chat_state.process.transactions import open_transactions
from chat_state.runtime.effects import outbox
from chat_state.runtime.effects.base import Context, Effect
from chat_state.runtime.effects.log import Record, StepLog
from chat_state.runtime.events.fields import optional_identifier
from chat_state.runtime.events.payload import Speaker
from chat_state.runtime.events.timer import Timer, TimerPayload
from chat_state.runtime.setup import Setup
from chat_state.stores.arguments import Duration, check_key, seconds
from chat_state.stores.changes import change
from chat_state.stores.codec import encode
from chat_state.stores.ids import digest
from chat_state.stores.records import Change, Snapshot, Turn


class TimerWrite(NamedTuple):
    """A request to set a timer, or to remove it if ``meaning`` is empty."""

    timer: str
    meaning: str = ""
    payload: str = ""
    after: float | None = None
    at: float | None = None


class Timers(Effect[TimerWrite]):
    """Sets and removes timers. A rerun matches the writes to each timer by their order."""

    kind = "timer"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._newest = {r["timer"]: r for r in self._log.earlier if r["step_kind"] == self.kind}
        """By timer: the last write that any attempt has applied."""
        self._wanted: dict[str, Record] = {}
        """By timer: the last write that this attempt has applied or skipped."""

    def schedule(
        self, name: str, data: Any, after: Duration | None, at: datetime | None, key: object
    ) -> None:
        if (after is None) == (at is None):
            raise InvalidValue("Give a timer either after= or at=.")
        is_aware = isinstance(at, datetime) and (at.utcoffset() is not None or not settings.USE_TZ)
        if at is not None and not is_aware:
            raise InvalidValue("at must be a datetime with a time zone.")
        delay = None if at else seconds(after, "after", allow_zero=True)
        meaning = digest(encode(data), repr((after, at)))
        user_id, actor, platform, _, context, _ = self._speaker
        timer = Timer(
            name=check_key(name, "A timer's name"),
            data=data,
            key=optional_identifier(key, "key"),
            conversation=self._conversation.key,
            actor=actor,
            platform=platform or "web",
        )
        payload = TimerPayload(
            event=timer, user_id=user_id, trace=telemetry.current_trace(), inherited_context=context
        ).pack()
        timestamp = at.timestamp() if at else None
        self._request(TimerWrite(self._id_of(name, key), meaning, payload, delay, timestamp))

    def unschedule(self, name: str, key: object) -> None:
        self._request(TimerWrite(self._id_of(name, key)))

    def _request(self, write: TimerWrite) -> None:
        if self._log.lease or not open_transactions():
            self.perform(write)
            return
        setup, conversation, user_id = self._setup, self._conversation, self._speaker.user_id
        item = {"timer": write, "conversation": conversation.key, "user_id": user_id}
        apply, wake = partial(self.apply_item, setup), lambda _: setup.wake(conversation)
        outbox.after_commit(setup, conversation, user_id, item, apply, wake)

    @classmethod
    def apply_item(cls, setup: Setup, item: outbox.Item, number: int | None) -> bool:
        """Make a write that waited for its caller's transaction. See ``Outbox.take``."""
        write, speaker = TimerWrite(*item["timer"]), Speaker(item["user_id"], None, None)
        conversation = setup.scope.conversation(item["conversation"])
        timers = cls(Context(setup, conversation, speaker, StepLog()))

        def transition(snapshot: Snapshot) -> Change | None:
            writes = timers._writing(write, snapshot)
            return writes and writes._replace(outbox_item=number)

        return timers._change_turns(transition, None, write.timer)

    def identify(self, request: TimerWrite) -> str:
        return self._log.next_id(f"timer {request.timer}")

    def is_same(self, request: TimerWrite, earlier: Record) -> bool:
        return earlier["meaning"] == request.meaning and not self._is_overwritten(earlier)

    def apply(self, request: TimerWrite, call: str) -> Record:
        earlier, newest = self._log.unreached.get(call), self._newest.get(request.timer)
        # If an earlier attempt set the timer at this call and it is gone, it has fired, and must
        # not fire twice.
        was_set = earlier and earlier["meaning"] and newest and newest["meaning"]
        only_if_pending = bool(was_set and earlier and not self._is_overwritten(earlier))

        def transition(snapshot: Snapshot) -> Change | None:
            is_wanted = snapshot.turn or not only_if_pending
            return self._writing(request if is_wanted else TimerWrite(request.timer), snapshot)

        record = self._log.record(self.kind, call, **request._asdict())
        self._change_turns(transition, record, request.timer)
        self._newest[request.timer] = record
        self._wake_for_timer()
        return record

    def mark_done(self, record: Record) -> None:
        super().mark_done(record)
        if self._is_overwritten(record):
            # This write is in a skipped step, but must win. So the write that overwrote it is
            # marked to be undone.
            overwriting = self._wanted[record["timer"]]
            self._log.unreached[overwriting["call"]] = overwriting
        self._wanted[record["timer"]] = record

    def undo(self, record: Record) -> None:
        if not self._is_overwritten(record):
            undoing = partial(self._undoing, record["timer"])
            self._change_turns(undoing, self._log.withdraw(record), record["timer"])

    def _is_overwritten(self, earlier: Record) -> bool:
        """Whether a write that this attempt wants was applied after this one."""
        wanted = self._wanted.get(earlier["timer"])
        return bool(wanted and wanted["order"] > earlier["order"])

    def _undoing(self, timer_id: str, snapshot: Snapshot) -> Change | None:
        timer, wanted, own_id = snapshot.turn, self._wanted.get(timer_id), self._log.turn_id
        if timer and timer.set_by != own_id:
            return None
        if wanted:
            has_fired = not timer and self._newest[timer_id]["meaning"]
            is_known = "payload" in wanted and not has_fired
            write = is_known and TimerWrite(*(wanted[name] for name in TimerWrite._fields))
            return self._writing(write, snapshot) if write else None
        turns = self._storage.turns
        for backup in turns.find([_backup_id(timer_id)]):
            if backup.owner == own_id and (contents := turns.contents(backup.id)):
                restored = backup._replace(
                    id=timer_id, status="pending", owner="", ready_at=backup.backed_up_time
                )._replace(backed_up_time=None, expires_at=None)
                return change(snapshot, put=[(timer, restored, contents.payload)], forget=[backup])
        return timer and change(snapshot, forget=[timer])

    def _writing(self, write: TimerWrite, snapshot: Snapshot) -> Change | None:
        turns, own_id, timer = self._storage.turns, self._log.turn_id, snapshot.turn
        backup_id = _backup_id(write.timer)
        found = {turn.id: turn for turn in turns.find([backup_id, *filter(None, [own_id])])}
        own, backup = found.get(own_id), found.get(backup_id)
        put: list[tuple[Turn | None, Turn, str]] = []
        update, forget = [], []
        if own and timer and timer.set_by != own_id and (contents := turns.contents(timer.id)):
            kept = timer._replace(
                id=backup_id,
                status="backup",
                owner=own_id,
                ready_at=None,
                backed_up_time=timer.ready_at,
            )
            put.append((backup, kept, contents.payload))
            update.append((own, own._replace(backups=f"{own.backups} {backup_id}".strip())))
        elif backup and backup.owner != own_id:
            forget.append(backup)
        if write.meaning:
            now = snapshot.now()
            new = Turn(
                self._conversation,
                write.timer,
                "pending",
                ready_at=now + (write.after or 0) if write.at is None else write.at,
                kind=TimerPayload.kind,
                user_ref=self._setup.scope.user_ref(self._speaker.user_id),
                queued_at=now,
                set_by=own_id,
                tenant=self._log.tenant,
            )
            put.append((timer, new, write.payload))
        elif timer:
            forget.append(timer)
        # In a turn, even a write that changes nothing is recorded, so that no rerun makes it.
        if own_id or put or forget:
            return change(snapshot, put=put, update=update, forget=forget)
        return None

    def _id_of(self, name: str, key: object) -> str:
        name, key = check_key(name, "A timer's name"), optional_identifier(key, "key")
        # The digest has five parts so that it cannot equal an event's id, which has three that a
        # platform could choose.
        return digest(self._conversation.id, "timer", name, "key", key or "")


def _backup_id(timer_id: str) -> str:
    return digest(timer_id, "backup")
