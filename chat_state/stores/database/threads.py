from collections.abc import Iterator
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import QuerySet

from chat_state.models import Subscription, ThreadState
from chat_state.stores.database import reads
from chat_state.stores.database.clock import Now, after
from chat_state.stores.database.database import Table, atomic
from chat_state.stores.database.fence import pass_fence, take_back_step
from chat_state.stores.database.queries import before_reading_to_write, delete, in_pages, insert
from chat_state.stores.ids import state_tag
from chat_state.stores.records import Conversation, Fence, Scope
from chat_state.stores.storage import ThreadStorage


def _kept(idle_for: float, **which: object) -> tuple[QuerySet[Any], QuerySet[Any]]:
    if idle_for:
        which["active_at__lte"] = after(-idle_for)
    return ThreadState.objects.filter(**which), Subscription.objects.filter(**which)


class Threads(Table, ThreadStorage):
    def state(self, conversation: Conversation) -> str | None:
        def read(connection: BaseDatabaseWrapper) -> Any:
            before_reading_to_write(connection, ThreadState, conversation.id)
            return self.execute(connection, reads.STATE, {"id": conversation.id})[0]

        return next((value for (value,) in self.database.run(read)), None)

    @atomic
    def save_state(
        self,
        using: str,
        fence: Fence | None,
        conversation: Conversation,
        value: str | None,
        seen: str | None,
    ) -> bool:
        pass_fence(using, fence)
        row = ThreadState.objects.using(using).filter(id=conversation.id)
        if self._replace(row, conversation, value, seen):
            return True
        take_back_step(using, fence)
        return False

    def is_subscribed(self, conversation: Conversation) -> bool:
        return bool(self.read(reads.IS_SUBSCRIBED, {"id": conversation.id}))

    @atomic
    def set_subscribed(
        self, using: str, fence: Fence | None, conversation: Conversation, on: bool
    ) -> None:
        pass_fence(using, fence)
        if on:
            insert(using, Subscription(**self._names(conversation)), replace=("key",))
        else:
            delete(Subscription.objects.using(using).filter(id=conversation.id))

    @atomic
    def touch(self, using: str, conversation: Conversation) -> None:
        for rows in _kept(0, id=conversation.id):
            rows.using(using).update(active_at=Now())

    def conversations(self, scope: Scope, idle_for: float = 0) -> Iterator[str]:
        for rows in _kept(idle_for, scope=scope.id):
            for page in in_pages(self.database, rows.values_list("pk", "key")):
                yield from (key for _, key in page)

    @atomic
    def erase_conversation(
        self, using: str, conversation: Conversation, idle_for: float = 0
    ) -> tuple[int, int]:
        states, subscriptions = _kept(idle_for, id=conversation.id)
        return delete(states.using(using)), delete(subscriptions.using(using))

    def _replace(
        self,
        row: QuerySet[ThreadState],
        conversation: Conversation,
        value: str | None,
        seen: str | None,
    ) -> bool:
        tag, expected = state_tag(value), row if seen is None else row.filter(tag=seen)
        if delete(expected) if value is None else expected.update(value=value, tag=tag):
            return True
        # No row matched. That is right only if there is none, and the caller expected none.
        if seen or (seen is not None and row.exists()):
            return False
        if value is not None:
            insert(row.db, ThreadState(value=value, tag=tag, **self._names(conversation)))
        return True

    def _names(self, conversation: Conversation) -> dict[str, Any]:
        return conversation._asdict() | {"prefix": self.prefix, "active_at": Now()}
