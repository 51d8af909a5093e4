from django.db.models import QuerySet

from chat_state.models import Subscription, ThreadState
from chat_state.stores.database.database import Table, atomic, autocommit
from chat_state.stores.database.fence import pass_fence, take_back_step
from chat_state.stores.database.queries import before_reading_to_write, delete, insert
from chat_state.stores.ids import state_tag
from chat_state.stores.records import Conversation, Fence
from chat_state.stores.storage import ThreadStorage


class Threads(Table, ThreadStorage):
    """``ThreadStorage`` on any of the databases."""

    @autocommit
    def state(self, using: str, conversation: Conversation) -> str | None:
        row = ThreadState.objects.using(using).filter(id=conversation.id)
        before_reading_to_write(row)
        return row.values_list("value", flat=True).first()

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

    @autocommit
    def is_subscribed(self, using: str, conversation: Conversation) -> bool:
        return Subscription.objects.using(using).filter(id=conversation.id).exists()

    @atomic
    def set_subscribed(
        self, using: str, fence: Fence | None, conversation: Conversation, on: bool
    ) -> None:
        pass_fence(using, fence)
        if on:
            insert(using, Subscription(**self._names(conversation)), replace=("key",))
        else:
            delete(Subscription.objects.using(using).filter(id=conversation.id))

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

    def _names(self, conversation: Conversation) -> dict[str, str]:
        id_, _, channel, key = conversation
        return {"id": id_, "prefix": self.prefix, "channel": channel, "key": key}
