"""Lists and queues. Each write locks the head row first, which makes the bounds exact."""

from django.db.models import F, Q, QuerySet

from chat_state.models import Sequence, SequenceItem
from chat_state.stores.database.clock import Now, after
from chat_state.stores.database.database import Table, atomic, autocommit
from chat_state.stores.database.queries import delete, hold, insert
from chat_state.stores.sequences import Bounds, Pushed, SequenceKind, SequenceStorage


def _read(head: QuerySet[Sequence]) -> tuple[int, int, bool]:
    """The live positions, and whether the head has expired."""
    start, stop, expires_at, now = head.values_list("start", "stop", "expires_at", Now()).get()
    expired = expires_at is not None and expires_at <= now
    return stop if expired else start, stop, expired


def _bound(index: int) -> object:
    return F("sequence__stop" if index < 0 else "sequence__start") + index


class Sequences(Table, SequenceStorage):
    @atomic
    def push(self, using: str, kind: SequenceKind, key: str, value: str, bounds: Bounds) -> Pushed:
        cap, evict, ttl = bounds
        id_ = self.id_of(kind, key)
        head = self._held(using, id_, kind, key)
        start, stop, expired = _read(head)
        if cap and stop - start >= cap and not evict:
            return False, stop - start
        insert(using, SequenceItem(sequence_id=id_, position=stop, value=value))
        keep_from = max(start, stop + 1 - cap) if cap else start
        if expired or keep_from > start:
            delete(self._items(using, id_).filter(position__lt=keep_from))
        expiry = {"expires_at": after(ttl)} if ttl or expired else {}
        head.update(start=keep_from, stop=stop + 1, **expiry)
        return True, stop + 1 - keep_from

    @autocommit
    def slice(self, using: str, key: str, start: int, stop: int) -> str:
        items = self._items(using, self.id_of("list", key)).filter(
            Q(sequence__expires_at=None) | Q(sequence__expires_at__gt=Now()),
            position__gte=_bound(start),
            position__lt=_bound(stop),
        )
        return ",".join(items.order_by("position").values_list("value", flat=True))

    @atomic
    def trim(self, using: str, key: str, length: int) -> None:
        id_ = self.id_of("list", key)
        head = Sequence.objects.using(using).filter(id=id_)
        if hold(head):
            start, stop, _ = _read(head)
            self._advance(head, id_, max(start, stop - length), stop)

    @atomic
    def pop(self, using: str, key: str) -> str | None:
        id_ = self.id_of("queue", key)
        head = Sequence.objects.using(using).filter(id=id_)
        if not hold(head):
            return None
        start, stop, _ = _read(head)
        value = self._items(using, id_).values_list("value", flat=True).get(position=start)
        self._advance(head, id_, start + 1, stop)
        return value

    @atomic
    def put_back(self, using: str, key: str, value: str) -> None:
        id_ = self.id_of("queue", key)
        start, _, _ = _read(head := self._held(using, id_, "queue", key))
        insert(using, SequenceItem(sequence_id=id_, position=start - 1, value=value))
        head.update(start=start - 1)

    @autocommit
    def depth(self, using: str, key: str) -> int:
        head = Sequence.objects.using(using).filter(id=self.id_of("queue", key))
        return head.values_list(F("stop") - F("start"), flat=True).first() or 0

    def _held(self, using: str, id_: str, kind: SequenceKind, key: str) -> QuerySet[Sequence]:
        """Lock a sequence's head, and make it if there is none."""
        head = Sequence.objects.using(using).filter(id=id_)
        if not hold(head):
            insert(using, Sequence(id=id_, prefix=self.prefix, kind=kind, key=key))
        return head

    def _items(self, using: str, id_: str) -> QuerySet[SequenceItem]:
        return SequenceItem.objects.using(using).filter(sequence_id=id_)

    def _advance(self, head: QuerySet[Sequence], id_: str, start: int, stop: int) -> None:
        delete(self._items(head.db, id_).filter(position__lt=start))
        if start == stop:
            delete(head)
        else:
            head.update(start=start)
