import asyncio
import sys

import pytest

if sys.version_info < (3, 12):
    pytest.skip("chat-sdk needs Python 3.12", allow_module_level=True)
pytest.importorskip("chat_sdk")

from chat_sdk import Chat
from chat_sdk.errors import StateNotConnectedError
from chat_sdk.state.memory import MemoryStateAdapter
from chat_sdk.testing import create_mock_adapter, create_test_message
from chat_sdk.types import (
    Attachment,
    ChatConfig,
    ListQuery,
    QueueEntry,
    StateAdapter,
    TranscriptsConfig,
)

from chat_state.contrib.chat_sdk import DjangoStateAdapter
from chat_state.testing.helpers import outlast, wait_until
from tests.support import sites
from tests.support.platforms import signed, slack_event

THREAD = "slack:C1:1.0"
FILES = [
    Attachment("file", name="a", fetch_metadata={"url": "u"}),
    Attachment("image", data=b"\0\xff"),
]


async def exercise(state, pass_time):
    """Every method of the protocol. Returns what they all returned."""
    with pytest.raises(StateNotConnectedError):
        await state.get("k")
    await state.connect()
    seen = [await state.subscribe("t"), await state.is_subscribed("t")]
    seen += [await state.unsubscribe("t"), await state.is_subscribed("t")]

    lock, brief = await state.acquire_lock("t", 600_000), await state.acquire_lock("brief", 20)
    seen += [
        lock.thread_id,
        await state.acquire_lock("t", 9),
        await state.extend_lock(lock, 600_000),
    ]
    await state.force_release_lock("t")
    newer = await state.acquire_lock("t", 600_000)
    seen += [await state.release_lock(lock), await state.extend_lock(lock, 600_000)]
    seen += [await state.acquire_lock("t", 9), await state.release_lock(newer)]

    seen += [await state.set("brief", 1, 20), await state.set("zero", {"a": None}, 0)]
    seen += [await state.set_if_not_exists("zero", 2), await state.set_if_not_exists("new", 2, 0)]
    for number in range(4):
        await state.append_to_list("capped", number, max_length=2)
        await state.append_to_list("brief list", number, max_length=0, ttl_ms=20)
    await state.append_to_list("lifted", 1, ttl_ms=500)
    await state.append_to_list("lifted", 2)
    await asyncio.to_thread(pass_time)
    seen += [await state.get(key) for key in ("brief", "zero", "new")]
    seen += [await state.get_list(key) for key in ("capped", "brief list", "lifted")]
    seen += [await state.extend_lock(brief, 9), bool(await state.acquire_lock("t", 9))]
    seen += [await state.delete("zero"), await state.delete("capped")]
    seen += [await state.get("zero"), await state.get_list("capped")]

    for number in range(3):
        entry = QueueEntry(number, 5, create_test_message(str(number), "hi", attachments=FILES))
        seen.append(await state.enqueue("t", entry, 2))
    first = await state.dequeue("t")
    seen += [first.enqueued_at, first.expires_at, first.message.id, first.message.attachments]
    seen += [await state.queue_depth("t"), await state.enqueue("t", entry, 0)]
    return [*seen, await state.dequeue("t"), await state.disconnect()]


def test_it_answers_as_the_memory_adapter_does(store):
    assert all(hasattr(DjangoStateAdapter, name) for name in StateAdapter.__protocol_attrs__)
    ours, theirs = (
        asyncio.run(exercise(state, lambda: outlast(store, 0.5)))
        for state in (DjangoStateAdapter(store), MemoryStateAdapter())
    )
    assert ours == theirs


def test_a_real_chat_dedupes_subscribes_queues_and_remembers(store):
    platform, heard = create_mock_adapter(), []

    def start():
        config = {"user_name": "bot", "concurrency": "queue", "logger": "silent"}
        config |= {"identity": lambda context: "ann", "transcripts": TranscriptsConfig()}
        return Chat(ChatConfig({"slack": platform}, DjangoStateAdapter(store), **config))

    async def receive(chat, id_, **fields):
        message = create_test_message(id_, f"@bot {id_}", thread_id=THREAD, **fields)
        await chat.handle_incoming_message(platform, THREAD, message)

    async def main():
        chat, other_worker = start(), start()

        @chat.on_mention
        async def mentioned(thread, message, context=None):
            await thread.subscribe()
            await thread.set_state({"step": 1})
            await chat.transcripts.append(thread, message)
            await receive(other_worker, "b", attachments=FILES)
            heard.append(message.id)

        @chat.on_subscribed_message
        async def followed(thread, message, context=None):
            heard.append((message.id, message.attachments, await thread.get_state()))

        await chat.initialize()
        await other_worker.initialize()
        await receive(chat, "a", is_mention=True)
        await receive(chat, "a", is_mention=True)
        return await other_worker.transcripts.list(ListQuery("ann"))

    assert [entry.text for entry in asyncio.run(main())] == ["@bot a"]
    assert heard == ["a", ("b", FILES, {"step": 1})]


@pytest.mark.backends("sqlite")
@pytest.mark.parametrize(
    ("options", "expected"),
    [({"concurrency": "queue"}, "ac"), ({"concurrency": "queue", "lock_scope": "thread"}, "abc")],
)
def test_the_docs_set_up_answers_each_thread_of_a_channel(store, options, expected):
    platform, heard = create_mock_adapter(), []
    platform.lock_scope = "channel"  # As Telegram's and WhatsApp's adapters have it.
    config = ChatConfig(
        {"slack": platform}, DjangoStateAdapter(store), "bot", logger="silent", **options
    )
    chat = Chat(config)

    async def receive(id_):
        message = create_test_message(id_, "@bot", thread_id=f"slack:C1:{id_}", is_mention=True)
        await chat.handle_incoming_message(platform, message.thread_id, message)

    @chat.on_mention
    async def mentioned(thread, message, context=None):
        heard.append(message.id)
        if message.id == "a":
            await receive("b"), await receive("c")

    async def main():
        await chat.initialize()
        await receive("a")

    asyncio.run(main())
    assert "".join(heard) == expected


@pytest.mark.backends("sqlite")
@pytest.mark.parametrize("server", ["wsgi", "asgi"])
def test_the_view_answers_first_and_the_handler_lives_on(
    backend, store, tape, children, api, server
):
    pytest.importorskip("aiohttp")
    urls = {"ROOT_URLCONF": "tests.project.chat_sdk_urls", "SLACK_API_URL": api.url}
    env = sites.project(backend, store, tape, {}, **urls)
    start = sites.gunicorn if server == "wsgi" else sites.uvicorn
    site = start(children, f"tests.project.web:{server}", env)
    mention = slack_event(kind="app_mention")
    assert sites.fetch(f"{site}slack", *signed(mention, "wrong"))[0] == 401
    assert sites.fetch(f"{site}slack", b"\xff")[0] == 400
    assert sites.fetch(f"{site}down", *signed(mention))[0] == 503
    assert [sites.fetch(f"{site}slack", *signed(mention))[0] for _ in range(2)] == [200] * 2
    tape.wait_for("start")
    if server == "wsgi":
        children.terminate_all()
        wait_until(lambda: "Worker exiting" in children.logs())
    tape.add("go")
    assert len(api.sent("chat.postMessage", 1)) == len(tape.read("start")) == 1
