import time
from base64 import b64decode, b64encode
from typing import Any

from chat_sdk.errors import StateNotConnectedError
from chat_sdk.types import Lock, Message, QueueEntry

from chat_state import get_store
from chat_state.contrib.platforms import MAX_SECONDS, new_owner
from chat_state.stores import StateStore


def _seconds(milliseconds: int) -> float:
    return min(max(milliseconds, 1) / 1000, MAX_SECONDS)


def _lifetime(milliseconds: int | None) -> float | None:
    """Convert a TTL to seconds, or to None for no expiry. To chat-sdk, 0 means for ever."""
    return _seconds(milliseconds) if milliseconds else None


class DjangoStateAdapter:
    """chat-sdk's ``StateAdapter``, over a ``CHAT_STATE`` alias or a store."""

    def __init__(self, store: str | StateStore = "default") -> None:
        self._adapter, self._connected = store, False

    @property
    def _store(self) -> StateStore:
        if not self._connected:
            raise StateNotConnectedError(type(self).__name__)
        return get_store(self._adapter) if isinstance(self._adapter, str) else self._adapter

    async def connect(self) -> None:
        """Allow the other calls. The store connects by itself."""
        self._connected = True

    async def disconnect(self) -> None:
        """Refuse the other calls. Unlike the memory adapter's, this forgets no data."""
        self._connected = False

    async def subscribe(self, thread_id: str) -> None:
        """Mark a thread as subscribed."""
        await self._store.asubscribe(thread_id)

    async def unsubscribe(self, thread_id: str) -> None:
        """Remove a thread's subscription."""
        await self._store.aunsubscribe(thread_id)

    async def is_subscribed(self, thread_id: str) -> bool:
        """Whether the thread is subscribed."""
        return await self._store.ais_subscribed(thread_id)

    async def acquire_lock(self, thread_id: str, ttl_ms: int) -> Lock | None:
        """Take and return the thread's lock, or return None while someone holds it."""
        lock = Lock(thread_id, new_owner(), int(time.time() * 1000) + ttl_ms)
        acquired = await self._store.aacquire_lock(
            thread_id, owner=lock.token, ttl=_seconds(ttl_ms)
        )
        return lock if acquired else None

    async def release_lock(self, lock: Lock) -> None:
        """Free the lock, if it is still this holder's."""
        await self._store.arelease_lock(lock.thread_id, owner=lock.token)

    async def extend_lock(self, lock: Lock, ttl_ms: int) -> bool:
        """Make the lock end ``ttl_ms`` from now, if it is still this holder's."""
        return await self._store.aextend_lock(
            lock.thread_id, owner=lock.token, ttl=_seconds(ttl_ms)
        )

    async def force_release_lock(self, thread_id: str) -> None:
        """Free the thread's lock, whoever holds it."""
        owner = new_owner()
        await self._store.aforce_lock(thread_id, owner=owner, ttl=1)
        await self._store.arelease_lock(thread_id, owner=owner)

    async def get(self, key: str) -> Any | None:
        """Return the key's value, or None. A list of that name is not read."""
        return await self._store.aget(key)

    async def set(self, key: str, value: Any, ttl_ms: int | None = None) -> None:
        """Replace the value, which must be JSON."""
        await self._store.aset(key, value, _lifetime(ttl_ms))

    async def set_if_not_exists(self, key: str, value: Any, ttl_ms: int | None = None) -> bool:
        """Set a missing or expired key, atomically."""
        return await self._store.aset_if_absent(key, value, _lifetime(ttl_ms))

    async def delete(self, key: str) -> None:
        """Remove the value and the list of this name."""
        await self._store.adelete(key)
        await self._store.alist_delete(key)

    async def append_to_list(
        self, key: str, value: Any, *, max_length: int | None = None, ttl_ms: int | None = None
    ) -> None:
        """Append, and keep the newest ``max_length``."""
        # With no TTL our stores keep a list's expiry, where chat-sdk lifts it.
        ttl = _lifetime(ttl_ms) or MAX_SECONDS
        await self._store.alist_append(key, value, max_len=max_length or None, ttl=ttl)

    async def get_list(self, key: str) -> list[Any]:
        """The whole list, oldest first."""
        return await self._store.alist_range(key)

    async def enqueue(self, thread_id: str, entry: QueueEntry, max_size: int) -> int:
        """Queue a message and return the depth. A full queue drops its oldest."""
        if max_size < 1:
            while await self.dequeue(thread_id):
                pass
            return 0
        return await self._store.aenqueue(
            thread_id, _pack(entry), max_size=max_size, on_full="drop-oldest"
        )

    async def dequeue(self, thread_id: str) -> QueueEntry | None:
        """Take the thread's oldest queued message."""
        stored = await self._store.adequeue(thread_id)
        return None if stored is None else _unpack(**stored)

    async def queue_depth(self, thread_id: str) -> int:
        """How many messages the thread has queued."""
        return await self._store.aqueue_depth(thread_id)


def _pack(entry: QueueEntry) -> dict[str, Any]:
    fields = dict(vars(entry))
    if isinstance(message := entry.message, Message):
        # to_json() leaves out the bytes of an attachment that came inline.
        inline = [
            None if a.data is None else b64encode(a.data).decode() for a in message.attachments
        ]
        fields |= {"message": message.to_json(), "inline": inline}
    return fields


def _unpack(message: Any, inline: list[str | None] | None = None, **times: int) -> QueueEntry:
    if inline is not None:
        message = Message.from_json(message)
        for attachment, data in zip(message.attachments, inline, strict=True):
            attachment.data = None if data is None else b64decode(data)
    return QueueEntry(message=message, **times)
