"""``StateStore``: everything that is built on a store's eleven methods."""

from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from functools import cached_property, partial
from inspect import unwrap
from itertools import chain
from typing import Any, Literal, TypeVar

from django.core.checks import CheckMessage

from chat_state.exceptions import InvalidValue, MissingKey, QueueFull
from chat_state.process.offload import in_thread, run_shielded
from chat_state.stores import encryption
from chat_state.stores.arguments import (
    MAX_COUNT,
    Duration,
    check_count,
    check_index,
    check_key,
    optional_count,
    optional_seconds,
    options_of,
    seconds,
)
from chat_state.stores.blocking import MayBlock
from chat_state.stores.chat import upkeep
from chat_state.stores.chat.upkeep import Rewrite
from chat_state.stores.codec import decode, encode, seal, unseal
from chat_state.stores.defaults import Defaults
from chat_state.stores.kinds import KINDS
from chat_state.stores.listing import Listed
from chat_state.stores.primitives import Primitives
from chat_state.stores.renewing_lock import RenewingLock
from chat_state.stores.sealing import seal_values
from chat_state.stores.sequences import Bounds
from chat_state.stores.storage import Storage

T = TypeVar("T")
OnFull = Literal["raise", "drop-oldest", "drop-newest"]
Progress = Callable[[str, int], object]

SWEEP_NAMES = (
    *("locks", "values", "lists"),
    *dict.fromkeys(kind.swept_as for kind in KINDS if "expiry" in kind.indexes),
)
# Holds row locks for milliseconds, and is well under SQLite's limit on parameters.
BATCH_SIZE = 1000


class StateStore(MayBlock, Primitives):
    """The base of every store. A subclass writes the eleven abstract methods."""

    key_prefix = "chat_state"
    durable = True
    """Whether the data outlives this process and is shared with others."""

    def __init__(self, *, key_prefix: str = "chat_state") -> None:
        with options_of(type(self).__name__):
            self.key_prefix = check_key(key_prefix, "key_prefix")

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        seal_values(cls, StateStore)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.key_prefix!r}>"

    def consume(self, key: str, default: Any = None) -> Any:
        """Get and delete a value atomically, so that only one caller receives it."""
        return in_thread(self, self._consume, key, default)

    def _consume(self, key: str, default: Any) -> Any:
        with self._defaults.journal.transaction():
            missing = object()
            if (value := self.get(key, missing)) is missing:
                return default
            self.delete(key)
            return value

    def list_append(
        self, key: str, value: Any, *, max_len: int | None = None, ttl: Duration | None = None
    ) -> int:
        """Append, keep the newest ``max_len``, and return the length. ``ttl`` covers the list."""
        bounds = Bounds(optional_count(max_len, "max_len"), True, optional_seconds(ttl))
        item = encode(seal(value, f"list:{check_key(key)}"))
        return self.storage.sequences.push("list", key, item, bounds)[1]

    def list_range(self, key: str, start: int = 0, stop: int | None = None) -> list[Any]:
        """``list[start:stop]``, oldest first."""
        end = MAX_COUNT if stop is None else check_index(stop, "stop")
        items = self.storage.sequences.slice(check_key(key), check_index(start, "start"), end)
        return [unseal(item, f"list:{key}") for item in decode(f"[{items}]")]

    def list_trim(self, key: str, max_len: int) -> None:
        """Keep only the newest ``max_len`` items."""
        self.storage.sequences.trim(check_key(key), check_count(max_len, "max_len", least=0))

    def list_delete(self, key: str) -> None:
        """Remove the list, and no value or queue of that name."""
        self.list_trim(key, 0)

    def enqueue(
        self, key: str, value: Any, *, max_size: int | None = None, on_full: OnFull = "raise"
    ) -> int:
        """Add to the back of a queue, and return its depth."""
        if on_full not in ("raise", "drop-oldest", "drop-newest"):
            raise InvalidValue(
                f"on_full must be 'raise', 'drop-oldest' or 'drop-newest', not {on_full!r}."
            )
        bounds = Bounds(optional_count(max_size, "max_size"), evict=on_full == "drop-oldest")
        item = encode(seal(value, f"queue:{check_key(key)}"))
        stored, depth = self.storage.sequences.push("queue", key, item, bounds)
        if not stored and on_full == "raise":
            raise QueueFull(f"The queue {key!r} holds {depth} items, and max_size is {max_size}.")
        return depth

    def dequeue(self, key: str, default: Any = None) -> Any:
        """Take the oldest item, or ``default`` if the queue is empty."""
        if (value := self.storage.sequences.pop(check_key(key))) is None:
            return default
        try:
            return unseal(decode(value), f"queue:{key}")
        except MissingKey:
            self.storage.sequences.put_back(key, value)
            raise

    def queue_depth(self, key: str) -> int:
        """How many items the queue has."""
        return self.storage.sequences.depth(check_key(key))

    def lock(
        self, key: str, *, ttl: Duration = 60, wait: Duration = 0
    ) -> AbstractContextManager[None]:
        """Hold a self-renewing lock for a block. Raises ``LockTimeout``, or ``LeaseLost``."""
        return self._renewing_lock(key, ttl, wait)

    def alock(
        self, key: str, *, ttl: Duration = 60, wait: Duration = 0
    ) -> AbstractAsyncContextManager[None]:
        """``lock``, for ``async with``."""
        return self._renewing_lock(key, ttl, wait)

    def _renewing_lock(self, key: str, ttl: Duration, wait: Duration) -> RenewingLock:
        return RenewingLock(
            self, check_key(key), seconds(ttl), seconds(wait, "wait", allow_zero=True)
        )

    def cleanup_expired(
        self,
        *,
        batch_size: int = BATCH_SIZE,
        dry_run: bool = False,
        kinds: tuple[str, ...] = SWEEP_NAMES,
        progress: Progress | None = None,
    ) -> dict[str, int]:
        """Remove what has expired, and count it. ``progress`` gets a kind's count so far."""
        batch_size = check_count(batch_size, "batch_size")
        counts = dict.fromkeys(kinds, 0)
        self.storage.conversion.complete()
        for kind in kinds:
            sweep = self.storage.turns.sweep if kind == "turns" else partial(self.sweep, kind)
            has_leftovers = kind == "transcripts" and not dry_run
            leftovers = self.storage.sweep_after_entries() if has_leftovers else ()
            for removed in chain(sweep(batch_size, dry_run), leftovers):
                counts[kind] += removed
                if progress:
                    progress(kind, counts[kind])
        return counts

    # Hooks that a store may override.

    def sweep(self, kind: str, batch_size: int, dry_run: bool) -> Iterator[int]:
        """Remove the expired records of one kind, and yield the size of each batch."""
        if kind == "values" and self._lists_sealed_values() and not dry_run:
            self._defaults.sealed_values.sweep()
        if kind == "lists":
            return self._defaults.sequences.sweep(batch_size, dry_run)
        return upkeep.sweep(self.storage.backend, kind, batch_size, dry_run)

    def rewrite_values(self, change: Rewrite) -> Iterator[int]:
        """Replace each value, and item of a list or queue, that is still as it was read."""
        return self._defaults.rewrite_values(change)

    def release_listed_lock(self, lock: Listed) -> bool:
        """Release a lock that the admin has listed, if its owner still holds it."""
        return self.release_lock(lock.key, owner=lock.owner)

    def check(self, *, deploy: bool) -> list[CheckMessage]:
        """System checks: those of every command, or those of ``check --deploy``."""
        return []

    @property
    def storage(self) -> Storage:
        """Where lists, queues and a channel's records are kept."""
        return self._defaults.storage

    @cached_property
    def _defaults(self) -> Defaults:
        return Defaults(self, self.key_prefix)

    def _lists_sealed_values(self) -> bool:
        """Whether each encrypted value must be noted as it is set, for a rotation to find it."""
        is_default = unwrap(type(self).rewrite_values) is StateStore.rewrite_values
        return self.durable and is_default and bool(encryption.keys())

    # Async twins

    async def asubscribe(self, thread_id: str) -> None:
        """The async twin of ``subscribe``."""
        await run_shielded(self.subscribe, thread_id)

    async def aunsubscribe(self, thread_id: str) -> None:
        """The async twin of ``unsubscribe``."""
        await run_shielded(self.unsubscribe, thread_id)

    async def ais_subscribed(self, thread_id: str) -> bool:
        """The async twin of ``is_subscribed``."""
        return await run_shielded(self.is_subscribed, thread_id)

    async def aacquire_lock(self, key: str, *, owner: str, ttl: Duration) -> bool:
        """The async twin of ``acquire_lock``."""
        return await run_shielded(self.acquire_lock, key, owner=owner, ttl=ttl)

    async def arelease_lock(self, key: str, *, owner: str) -> bool:
        """The async twin of ``release_lock``."""
        return await run_shielded(self.release_lock, key, owner=owner)

    async def aforce_lock(self, key: str, *, owner: str, ttl: Duration) -> bool:
        """The async twin of ``force_lock``."""
        return await run_shielded(self.force_lock, key, owner=owner, ttl=ttl)

    async def aextend_lock(self, key: str, *, owner: str, ttl: Duration) -> bool:
        """The async twin of ``extend_lock``."""
        return await run_shielded(self.extend_lock, key, owner=owner, ttl=ttl)

    async def aget(self, key: str, default: Any = None) -> Any:
        """The async twin of ``get``."""
        return await run_shielded(self.get, key, default)

    async def aset(self, key: str, value: T, ttl: Duration | None = None) -> T:
        """The async twin of ``set``."""
        return await run_shielded(lambda: self.set(key, value, ttl))

    async def adelete(self, key: str) -> None:
        """The async twin of ``delete``."""
        await run_shielded(self.delete, key)

    async def aset_if_absent(self, key: str, value: Any, ttl: Duration | None = None) -> bool:
        """The async twin of ``set_if_absent``."""
        return await run_shielded(self.set_if_absent, key, value, ttl)

    async def aconsume(self, key: str, default: Any = None) -> Any:
        """The async twin of ``consume``."""
        return await run_shielded(self.consume, key, default)

    async def alist_append(
        self, key: str, value: Any, *, max_len: int | None = None, ttl: Duration | None = None
    ) -> int:
        """The async twin of ``list_append``."""
        return await run_shielded(self.list_append, key, value, max_len=max_len, ttl=ttl)

    async def alist_range(self, key: str, start: int = 0, stop: int | None = None) -> list[Any]:
        """The async twin of ``list_range``."""
        return await run_shielded(self.list_range, key, start, stop)

    async def alist_trim(self, key: str, max_len: int) -> None:
        """The async twin of ``list_trim``."""
        await run_shielded(self.list_trim, key, max_len)

    async def alist_delete(self, key: str) -> None:
        """The async twin of ``list_delete``."""
        await run_shielded(self.list_delete, key)

    async def aenqueue(
        self, key: str, value: Any, *, max_size: int | None = None, on_full: OnFull = "raise"
    ) -> int:
        """The async twin of ``enqueue``."""
        return await run_shielded(self.enqueue, key, value, max_size=max_size, on_full=on_full)

    async def adequeue(self, key: str, default: Any = None) -> Any:
        """The async twin of ``dequeue``."""
        return await run_shielded(self.dequeue, key, default)

    async def aqueue_depth(self, key: str) -> int:
        """The async twin of ``queue_depth``."""
        return await run_shielded(self.queue_depth, key)

    async def acleanup_expired(
        self,
        *,
        batch_size: int = BATCH_SIZE,
        dry_run: bool = False,
        kinds: tuple[str, ...] = SWEEP_NAMES,
        progress: Progress | None = None,
    ) -> dict[str, int]:
        """The async twin of ``cleanup_expired``."""
        clean_up = partial(self.cleanup_expired, batch_size=batch_size, dry_run=dry_run)
        return await run_shielded(in_thread, self, clean_up, kinds=kinds, progress=progress)
