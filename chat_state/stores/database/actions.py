from collections.abc import Iterator

from django.db.models import Q

from chat_state.models import Action
from chat_state.stores.database.clock import Now, after
from chat_state.stores.database.database import Table, atomic
from chat_state.stores.database.fence import pass_fence
from chat_state.stores.database.queries import conversation_keys, delete, in_pages, insert
from chat_state.stores.database.rows import ACTION
from chat_state.stores.records import Conversation, Fence, Scope, StoredAction
from chat_state.stores.storage import ActionStorage


class Actions(Table, ActionStorage):
    @atomic
    def add(self, using: str, fence: Fence | None, action: StoredAction, ttl: float) -> None:
        pass_fence(using, fence)
        fields = ACTION.for_orm(action)
        fields |= {"prefix": self.prefix, "created_at": Now(), "expires_at": after(ttl)}
        insert(using, Action(**fields))

    def of_user(self, user_ref: str) -> Iterator[StoredAction]:
        return self._live(Q(user_ref=user_ref) | Q(decider_ref=user_ref))

    def open_in(self, conversation: Conversation) -> Iterator[StoredAction]:
        return self._live(Q(conversation_ref=conversation.id, decided_at=None))

    def _live(self, condition: Q) -> Iterator[StoredAction]:
        rows = Action.objects.filter(condition, expires_at__gt=Now())
        for page in in_pages(self.database, rows.values_list(*ACTION.columns), 100):
            yield from map(ACTION.from_orm, page)

    def containing(self, scope: Scope, text: str) -> Iterator[StoredAction]:
        rows = Action.objects.filter(scope=scope.id, terms__contains=text)
        found = rows.values_list(*ACTION.columns)
        return map(ACTION.from_orm, self.database.run(lambda c: [*found.using(c.alias)], long=True))

    @atomic
    def erase(self, using: str, user_ref: str) -> int:
        actions = Action.objects.using(using)
        deleted = delete(actions.filter(user_ref=user_ref))
        return deleted + actions.filter(decider_ref=user_ref).update(decided_by="", decider_ref="")

    def conversations(self, scope: Scope) -> Iterator[str]:
        return conversation_keys(self.database, Action.objects.filter(scope=scope.id))

    @atomic
    def erase_conversation(self, using: str, conversation: Conversation) -> int:
        return delete(Action.objects.using(using).filter(conversation_ref=conversation.id))
