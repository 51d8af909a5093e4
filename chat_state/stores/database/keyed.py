"""Subscriptions, locks and values: one row for each key."""

from typing import Any

from chat_state.models import CacheEntry, Lock, Subscription
from chat_state.stores.database.clock import NOW_SQL, Now, after, live
from chat_state.stores.database.database import Table, atomic, autocommit
from chat_state.stores.database.queries import delete, hold, insert
from chat_state.stores.ids import digest


class Subscriptions(Table):
    @autocommit
    def add(self, using: str, key: str) -> None:
        row = Subscription(id=self.id_of(key), prefix=self.prefix, key=key)
        insert(using, row, replace=("key",))

    @autocommit
    def remove(self, using: str, key: str) -> None:
        delete(Subscription.objects.using(using).filter(id=self.id_of(key)))

    def contains(self, key: str) -> bool:
        find = "SELECT 1 FROM chat_state_subscription WHERE id = %(id)s"
        return bool(self.select(find, {"id": self.id_of(key)}))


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
    _HOLDER = ("owner", "owner_ref", "acquired_at", "expires_at")

    @autocommit
    def acquire(self, using: str, key: str, owner: str, ttl: float) -> bool:
        return _claim(using, self._row(key, owner, ttl), self._HOLDER)

    @autocommit
    def force(self, using: str, key: str, owner: str, ttl: float) -> None:
        insert(using, self._row(key, owner, ttl), replace=self._HOLDER)

    def extend(self, key: str, owner: str, ttl: float) -> bool:
        extend = f"UPDATE chat_state_lock SET expires_at = {NOW_SQL[self.vendor]} + %(ttl)s"
        return self._if_held(extend, key, owner, ttl=ttl)

    def release(self, key: str, owner: str) -> bool:
        return self._if_held("DELETE FROM chat_state_lock", key, owner)

    @autocommit
    def release_hold(self, using: str, key: str, owner: str, taken_at: float) -> bool:
        """Delete a lock, expired or not, unless it was taken after ``taken_at``."""
        own = Lock.objects.using(using).filter(id=self.id_of(key), owner_ref=digest(owner))
        # A datetime is a rounded float.
        return bool(delete(own.filter(acquired_at__lte=taken_at + 1e-5)))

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

    def _if_held(self, statement: str, key: str, owner: str, **params: float) -> bool:
        held = f"id = %(id)s AND owner_ref = %(owner)s AND expires_at > {NOW_SQL[self.vendor]}"
        whose = {"id": self.id_of(key), "owner": digest(owner)}
        return self.modify(f"{statement} WHERE {held}", whose | params)


class Values(Table):
    _CONTENT = ("value", "expires_at")

    def get(self, key: str) -> Any:
        live = f"id = %(id)s AND (expires_at IS NULL OR expires_at > {NOW_SQL[self.vendor]})"
        get = f"SELECT value FROM chat_state_cacheentry WHERE {live}"
        return self.scalar(get, {"id": self.id_of(key)})

    @autocommit
    def set(self, using: str, key: str, value: str, ttl: float | None) -> None:
        insert(using, self._row(key, value, ttl), replace=self._CONTENT)

    @autocommit
    def add(self, using: str, key: str, value: str, ttl: float | None) -> bool:
        return _claim(using, self._row(key, value, ttl), self._CONTENT)

    @autocommit
    def remove(self, using: str, key: str) -> None:
        delete(CacheEntry.objects.using(using).filter(id=self.id_of(key)))

    @atomic
    def consume(self, using: str, key: str) -> str | None:
        row = CacheEntry.objects.using(using).filter(id=self.id_of(key))
        if not hold(row.filter(live())):
            return None
        value = row.values_list("value", flat=True).get()
        delete(row)
        return value

    def _row(self, key: str, value: str, ttl: float | None) -> CacheEntry:
        return CacheEntry(
            id=self.id_of(key), prefix=self.prefix, key=key, value=value, expires_at=after(ttl)
        )
