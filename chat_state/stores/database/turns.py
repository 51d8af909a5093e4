from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any, TypeVar

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Q, QuerySet

from chat_state import models
from chat_state.stores.database.clock import Now, read_clock
from chat_state.stores.database.database import Table, atomic, autocommit
from chat_state.stores.database.fence import pass_fence
from chat_state.stores.database.queries import (
    before_reading_to_write,
    delete,
    hold,
    in_pages,
    insert,
    plain,
)
from chat_state.stores.database.rows import (
    ACTION_COLUMNS,
    DECISION_COLUMNS,
    PLACE_COLUMNS,
    TURN_COLUMNS,
    columns,
    place,
    to_action,
    to_turn,
)
from chat_state.stores.database.sweep import due_batches
from chat_state.stores.records import (
    Change,
    Conversation,
    Fence,
    Head,
    Scope,
    StoredAction,
    Turn,
    TurnContents,
    View,
)
from chat_state.stores.storage import TurnStorage

T = TypeVar("T")


def _rows(*conditions: Q, **lookups: Any) -> QuerySet[models.Turn, tuple[Any, ...]]:
    turns = models.Turn.objects.filter(*conditions, **lookups)
    return turns.values_list(*TURN_COLUMNS, *PLACE_COLUMNS)


def _first(using: str, order: str, **lookups: Any) -> Turn | None:
    row = _rows(**lookups).using(using).order_by(order).first()
    return to_turn(row) if row else None


def _action(using: str, action_id: str) -> StoredAction | None:
    actions = models.Action.objects.using(using).filter(id=action_id)
    row = actions.values_list(*ACTION_COLUMNS, *PLACE_COLUMNS).first()
    return to_action(row) if row else None


class Turns(Table, TurnStorage):
    @autocommit
    def load(
        self, using: str, conversation: Conversation, turn_id: str = "", action_id: str = ""
    ) -> View:
        # These are several reads, so their order matters. The head comes first, so a commit
        # between them fails ours. Then each record comes before the one that it turns into:
        # an action before its click's turn, and a turn before its receipt.
        heads = models.Conversation.objects.using(using).filter(id=conversation.id)
        before_reading_to_write(heads)
        row = heads.values_list(Now(), *Head._fields).first()
        clock, *fields = plain(row) if row else [read_clock(using)]
        view = View(conversation, clock, monotonic(), Head(*fields))
        if action_id:
            view = view._replace(action=_action(using, action_id))
        if turn_id:
            turn = _first(using, "id", id=turn_id)
            receipt = models.Receipt.objects.using(using).filter(id=turn_id, expires_at__gt=Now())
            view = view._replace(turn=turn, finished=not turn and receipt.exists())
        if view.head.unfinished:
            own = {"conversation_ref": conversation.id}
            view = view._replace(
                front=_first(using, "position", position__isnull=False, **own),
                soonest=_first(using, "due_at", due_at__isnull=False, **own),
            )
        subscription = models.Subscription.objects.using(using).filter(id=conversation.id)
        return view._replace(subscribed=subscription.exists())

    @atomic
    def commit(self, using: str, view: View, change: Change) -> bool:
        if not self._swap_head(using, view, change.head):
            return False
        turns = models.Turn.objects.using(using)
        if turn := change.added:
            fields = place(turn.conversation) | columns(turn, TURN_COLUMNS)
            insert(using, models.Turn(prefix=self.prefix, payload=change.payload, **fields))
        if turn := change.updated:
            turns.filter(id=turn.id).update(**columns(turn, TURN_COLUMNS[1:]))
        if turn := change.removed:
            hold(turns.filter(id=turn.id))  # Or its holder could add a step after the next line.
            delete(models.TurnStep.objects.using(using).filter(turn_id=turn.id))
            delete(turns.filter(id=turn.id))
            if until := change.receipt_until:
                receipt = models.Receipt(id=turn.id, prefix=self.prefix, expires_at=until)
                insert(using, receipt, replace=("expires_at",))
        if action := change.action:
            actions = models.Action.objects.using(using)
            actions.filter(id=action.id).update(**columns(action, DECISION_COLUMNS))
        return True

    def contended(self, conversation: Conversation, attempt: Callable[[], T]) -> T:
        def with_the_head_locked(connection: BaseDatabaseWrapper) -> T:
            hold(models.Conversation.objects.using(connection.alias).filter(id=conversation.id))
            return attempt()

        return self.database.run_together(with_the_head_locked)

    def _swap_head(self, using: str, view: View, head: Head) -> bool:
        id_, scope, channel, key = view.conversation
        row = models.Conversation.objects.using(using).filter(id=id_)
        if row.filter(version=view.head.version).update(**head._asdict()):
            return True
        if view.head.version or row.exists():
            return False
        names = {"prefix": self.prefix, "scope": scope, "channel": channel, "key": key}
        insert(using, models.Conversation(id=id_, **names, **head._asdict()))
        return True

    @atomic
    def renew(self, using: str, fence: Fence, ttl: float) -> None:
        pass_fence(using, fence, ttl)

    @autocommit
    def contents(self, using: str, turn_id: str) -> TurnContents | None:
        steps = models.TurnStep.objects.using(using).filter(turn_id=turn_id)
        done = dict(steps.values_list("id", "value"))
        turn = models.Turn.objects.using(using).filter(id=turn_id)
        payload = turn.values_list("payload", flat=True).first()
        return TurnContents(payload, done) if payload else None

    @autocommit
    def find(self, using: str, turn_id: str) -> Turn | None:
        return _first(using, "id", id=turn_id)

    def busy(self, scope: Scope) -> Iterator[Conversation]:
        heads = models.Conversation.objects.filter(unfinished__gt=0, scope=scope.id)
        for page in in_pages(self.database, heads.values_list("id", "scope", "channel", "key")):
            yield from map(Conversation._make, page)

    def unfinished(self, conversation: Conversation) -> Iterator[Turn]:
        return self._all(Q(conversation_ref=conversation.id, position__isnull=False))

    def failed(self, scope: Scope) -> Iterator[Turn]:
        return self._all(Q(scope=scope.id, status="failed"))

    def of_user(self, user_ref: str) -> Iterator[Turn]:
        return self._all(Q(user_ref=user_ref) | Q(subject_ref=user_ref))

    def expired(self, batch_size: int) -> Iterator[list[Turn]]:
        due = models.Turn.objects.filter(prefix=self.prefix, expires_at__lte=self.database.now())
        for ids in due_batches(self.database, due, "expires_at", batch_size):
            yield list(self._all(Q(id__in=ids)))

    def _all(self, condition: Q) -> Iterator[Turn]:
        for page in in_pages(self.database, _rows(condition)):
            yield from map(to_turn, page)
