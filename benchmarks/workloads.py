"""The work that is timed, on a store of ours or on anything with its methods."""

from collections.abc import Awaitable, Callable
from typing import Any
from uuid import uuid4

from chat_state import Channel, Message, StoreConfig, Thread, TranscriptsConfig
from chat_state.stores import StateStore
from tests.support import backends

HISTORY, TTL = 500, 3600
STATE = {"stage": "review", "order": 42, "notes": "n" * 100}
TEXT = "a line of ordinary length, " * 6
ENTRY = {"role": "user", "text": TEXT}
CONVERSATIONS = 4
"""The timed work goes round this many, each with a full history."""


def new_store(backend: str) -> StateStore:
    store: StateStore = backends.make_store(backend, uuid4().hex[:10])
    return store


def _fill(store: Any) -> None:
    for number in range(CONVERSATIONS * HISTORY):
        store.list_append(f"c{number % CONVERSATIONS}", ENTRY, max_len=HISTORY, ttl=TTL)
    store.set("k", STATE, TTL)


def operations(store: Any) -> dict[str, Callable[[int], object]]:
    _fill(store)

    def store_turn(number: int) -> None:
        key = f"c{number % CONVERSATIONS}"
        assert store.set_if_absent(f"event {number}", True, TTL)
        store.is_subscribed(key)
        assert store.acquire_lock(key, owner="me", ttl=60)
        store.get(key)
        store.set(key, STATE, TTL)
        store.list_append(key, ENTRY, max_len=HISTORY, ttl=TTL)
        store.list_append(key, ENTRY, max_len=HISTORY, ttl=TTL)
        assert len(store.list_range(key, -20)) == 20
        store.release_lock(key, owner="me")

    def lock(number: int) -> None:
        store.acquire_lock("k", owner="me", ttl=60)
        store.release_lock("k", owner="me")

    return {
        "store turn": store_turn,
        "get": lambda number: store.get("k"),
        "set": lambda number: store.set("k", STATE, TTL),
        "set_if_absent": lambda number: store.set_if_absent(f"new {number}", True, TTL),
        "lock and release": lock,
    }


def async_operations(store: StateStore) -> dict[str, Callable[[int], Awaitable[object]]]:
    _fill(store)

    async def store_turn(number: int) -> None:
        key = f"c{number % CONVERSATIONS}"
        assert await store.aset_if_absent(f"event {number}", True, TTL)
        await store.ais_subscribed(key)
        assert await store.aacquire_lock(key, owner="me", ttl=60)
        await store.aget(key)
        await store.aset(key, STATE, TTL)
        await store.alist_append(key, ENTRY, max_len=HISTORY, ttl=TTL)
        await store.alist_append(key, ENTRY, max_len=HISTORY, ttl=TTL)
        assert len(await store.alist_range(key, -20)) == 20
        await store.arelease_lock(key, owner="me")

    async def lock(number: int) -> None:
        await store.aacquire_lock("k", owner="me", ttl=60)
        await store.arelease_lock("k", owner="me")

    return {
        "store turn": store_turn,
        "get": lambda number: store.aget("k"),
        "set": lambda number: store.aset("k", STATE, TTL),
        "set_if_absent": lambda number: store.aset_if_absent(f"new {number}", True, TTL),
        "lock and release": lock,
    }


def message(number: int, conversation: str | None = None) -> Message:
    key = conversation or f"c{number % CONVERSATIONS}"
    return Message(id=str(number), conversation=key, text=TEXT, actor=key, is_mention=True)


def converse(thread: Thread, message: Message) -> None:
    thread.state()
    thread.set_state(STATE | {"last": message.id})
    assert thread.transcript.last(20)
    thread.transcript.append(TEXT)


async def aconverse(thread: Thread, message: Message) -> None:
    await thread.astate()
    await thread.aset_state(STATE | {"last": message.id})
    assert await thread.transcript.alast(20)
    await thread.transcript.aappend(TEXT)


def bot(
    store: StateStore,
    handler: Callable[[Thread, Message], object] | None = None,
    history: int | None = None,
    **options: Any,
) -> Channel:
    """Serial. A handler gets transcripts, which start full unless ``history`` caps them."""
    kept = TranscriptsConfig(TTL, history or HISTORY) if handler or history else None
    config = StoreConfig(adapter=store, concurrency="serial", transcripts=kept, **options)
    channel = Channel(uuid4().hex[:7], store=config)
    channel.on_message(handler or (lambda thread, message: None))
    for number in range(CONVERSATIONS * HISTORY if handler and not history else 0):
        key = f"c{number % CONVERSATIONS}"
        channel.thread(key, user_id=f"web:{key}").transcript.append(TEXT)
    return channel
