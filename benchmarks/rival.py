"""The same work through chat-sdk."""

from collections.abc import Awaitable, Callable
from typing import Any

from chat_sdk import Chat
from chat_sdk.state.postgres import PostgresStateAdapter
from chat_sdk.state.redis import RedisStateAdapter
from chat_sdk.testing import create_mock_adapter, create_test_message
from chat_sdk.types import AppendInput, AppendOptions, ChatConfig, ListQuery, TranscriptsConfig

from benchmarks.servers import postgres_url
from benchmarks.workloads import CONVERSATIONS, ENTRY, HISTORY, STATE, TEXT, TTL
from tests.support import backends

Work = Callable[[int], Awaitable[object]]
TTL_MS = TTL * 1000


async def connect(backend: str) -> Any:
    state: Any = (
        PostgresStateAdapter(url=postgres_url())
        if backend == "postgres"
        else RedisStateAdapter(url=backends.urls["redis"])
    )
    await state.connect()
    return state


async def operations(state: Any) -> dict[str, Work]:
    for number in range(CONVERSATIONS * HISTORY):
        await state.append_to_list(f"c{number % CONVERSATIONS}", ENTRY)
    await state.set("k", STATE, TTL_MS)

    async def store_turn(number: int) -> None:
        key = f"c{number % CONVERSATIONS}"
        assert await state.set_if_not_exists(f"event {number}", True, TTL_MS)
        await state.is_subscribed(key)
        held = await state.acquire_lock(key, 60_000)
        await state.get(key)
        await state.set(key, STATE, TTL_MS)
        await state.append_to_list(key, ENTRY, max_length=HISTORY, ttl_ms=TTL_MS)
        await state.append_to_list(key, ENTRY, max_length=HISTORY, ttl_ms=TTL_MS)
        assert len((await state.get_list(key))[-20:]) == 20
        await state.release_lock(held)

    async def lock(number: int) -> None:
        await state.release_lock(await state.acquire_lock("k", 60_000))

    return {
        "store turn": store_turn,
        "get": lambda number: state.get("k"),
        "set": lambda number: state.set("k", STATE, TTL_MS),
        "set_if_absent": lambda number: state.set_if_not_exists(f"new {number}", True, TTL_MS),
        "lock and release": lock,
    }


async def dispatcher(state: Any) -> Work:
    platform: Any = create_mock_adapter()
    config = ChatConfig({"slack": platform}, state, "bot", concurrency="queue", logger="silent")
    config.identity = lambda context: context.author.user_id
    config.transcripts = TranscriptsConfig(max_per_user=HISTORY, retention=TTL_MS)
    chat, handled = Chat(config), []

    async def converse(thread: Any, message: Any, context: Any = None) -> None:
        await chat.transcripts.append(thread, message)
        await thread.get_state()
        await thread.set_state(STATE | {"last": message.id}, replace=True)
        assert await chat.transcripts.list(ListQuery(message.user_key, 20, thread_id=thread.id))
        reply = AppendInput("assistant", TEXT)
        await chat.transcripts.append(thread, reply, AppendOptions(message.user_key))
        handled.append(message.id)

    async def dispatch(number: int) -> None:
        thread_id = f"slack:C{number % CONVERSATIONS}:1"
        message = create_test_message(f"m{number}", TEXT, thread_id=thread_id, is_mention=True)
        message.author.user_id = thread_id
        await chat.handle_incoming_message(platform, thread_id, message)
        assert handled.pop() == message.id

    chat.on_mention(converse)
    await chat.initialize()
    for number in range(-CONVERSATIONS * HISTORY // 2, 0):
        await dispatch(number)
    return dispatch
