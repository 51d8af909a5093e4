"""Subscriptions, locks and values: one row for each key."""

from django.db.models import QuerySet

from chat_state.models import CacheEntry, Lock, Subscription
from chat_state.stores.database.clock import Now, after, live
from chat_state.stores.database.database import Table, atomic, autocommit
from chat_state.stores.database.queries import delete, hold, insert
from chat_state.stores.ids import digest


class Subscriptions(Table):
    """A store's own subscriptions."""

    @autocommit
    def add(self, using: str, key: str) -> None:
        row = Subscription(id=self.id_of(key), prefix=self.prefix, key=key)
        insert(using, row, replace=("key",))

    @autocommit
    def remove(self, using: str, key: str) -> None:
        delete(Subscription.objects.using(using).filter(id=self.id_of(key)))

    @autocommit
    def contains(self, using: str, key: str) -> bool:
        return Subscription.objects.using(using).filter(id=self.id_of(key)).exists()


def _claim(using: str, row: Lock | CacheEntry, fields: tuple[str, ...]) -> bool:
    """Take over an expired row or insert a new one.

    Not an upsert: MariaDB counts one affected row both for "inserted" and for "left alone".
    """
    existing = type(row).objects.using(using).filter(id=row.id)
    if existing.filter(expires_at__lte=Now()).update(**{f: getattr(row, f) for f in fields}):
        return True
    if existing.filter(live()).exists():
        return False
    insert(using, row)
    return True


class Locks(Table):
    """A store's locks."""

    _HOLDER = ("owner", "owner_ref", "acquired_at", "expires_at")

    @autocommit
    def acquire(self, using: str, key: str, owner: str, ttl: float) -> bool:
        return _claim(using, self._row(key, owner, ttl), self._HOLDER)

    @autocommit
    def force(self, using: str, key: str, owner: str, ttl: float) -> None:
        insert(using, self._row(key, owner, ttl), replace=self._HOLDER)

    @autocommit
    def extend(self, using: str, key: str, owner: str, ttl: float) -> bool:
        return bool(self._held(using, key, owner).update(expires_at=after(ttl)))

    @autocommit
    def release(self, using: str, key: str, owner: str) -> bool:
        return bool(delete(self._held(using, key, owner)))

    def _row(self, key: str, owner: str, ttl: float) -> Lock:
        return Lock(
            id=self.id_of(key),
            prefix=self.prefix,
            key=key,
            owner=owner,
            owner_ref=digest(owner),
            acquired_at=Now(),
            expires_at=after(ttl),
        )

    def _held(self, using: str, key: str, owner: str) -> QuerySet[Lock]:
        return Lock.objects.using(using).filter(
            id=self.id_of(key), owner_ref=digest(owner), expires_at__gt=Now()
        )


class Values(Table):
    """A store's values, as JSON text."""

    _CONTENT = ("value", "expires_at")

    @autocommit
    def get(self, using: str, key: str) -> str | None:
        """The live value."""
        return self._live(using, key).values_list("value", flat=True).first()

    @autocommit
    def set(self, using: str, key: str, value: str, ttl: float | None) -> None:
        """Replace the value and its expiry."""
        insert(using, self._row(key, value, ttl), replace=self._CONTENT)

    @autocommit
    def add(self, using: str, key: str, value: str, ttl: float | None) -> bool:
        return _claim(using, self._row(key, value, ttl), self._CONTENT)

    @autocommit
    def remove(self, using: str, key: str) -> None:
        delete(CacheEntry.objects.using(using).filter(id=self.id_of(key)))

    @atomic
    def consume(self, using: str, key: str) -> str | None:
        """Get and delete, with one winner."""
        if not hold(self._live(using, key)):
            return None
        row = CacheEntry.objects.using(using).filter(id=self.id_of(key))
        value = row.values_list("value", flat=True).get()
        delete(row)
        return value

    def _row(self, key: str, value: str, ttl: float | None) -> CacheEntry:
        return CacheEntry(
            id=self.id_of(key), prefix=self.prefix, key=key, value=value, expires_at=after(ttl)
        )

    def _live(self, using: str, key: str) -> QuerySet[CacheEntry]:
        return CacheEntry.objects.using(using).filter(live(), id=self.id_of(key))
