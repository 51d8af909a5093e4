from chat_state.models import Subscription, ThreadState
from chat_state.stores.database.database import Table, atomic, autocommit
from chat_state.stores.database.fence import pass_fence
from chat_state.stores.database.queries import before_reading_to_write, delete, hold, insert
from chat_state.stores.ids import state_tag
from chat_state.stores.records import Conversation, Fence
from chat_state.stores.storage import ThreadStorage


class Threads(Table, ThreadStorage):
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
        stored = row.values_list("tag", flat=True).get() if hold(row) else state_tag(None)
        if seen not in (None, stored):
            return False
        if value is None:
            delete(row.filter(tag=stored))
        elif stored:
            row.update(value=value, tag=state_tag(value))
        else:
            names = self._names(conversation)
            insert(using, ThreadState(value=value, tag=state_tag(value), **names))
        return True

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

    def _names(self, conversation: Conversation) -> dict[str, str]:
        id_, _, channel, key = conversation
        return {"id": id_, "prefix": self.prefix, "channel": channel, "key": key}
