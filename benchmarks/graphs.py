"""A turn of a LangChain agent in ``run``, and with LangGraph's own checkpointer for PostgreSQL."""

from itertools import cycle
from typing import Any
from uuid import uuid4

from langchain.agents import create_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langgraph.checkpoint.postgres import PostgresSaver

from benchmarks import servers
from benchmarks.timing import Batch, awaited, blocking, interleave, table
from chat_state import Channel, Message, StoreConfig, Thread, TranscriptsConfig
from chat_state.contrib import langgraph
from tests.support import backends

SIZES, TEXT = (10, 1000), "a line of ordinary length, " * 6
_SPACE = (
    "SELECT sum(pg_total_relation_size(oid)) FROM pg_class WHERE relkind = 'r' AND relname ~ '{}'"
)


def agent(**options: Any) -> Any:
    return create_agent(GenericFakeChatModel(messages=cycle([TEXT])), **options)


def ours(conversations: list[str]) -> Batch:
    store, graph = backends.make_store("postgres", uuid4().hex), agent()
    config: StoreConfig = StoreConfig(
        adapter=store, concurrency="serial", transcripts=TranscriptsConfig()
    )
    bot = Channel(uuid4().hex, store=config)

    @bot.on_message
    async def answer(thread: Thread, message: Message) -> None:
        await langgraph.run(thread, graph, message)

    async def turn(number: int) -> None:
        where = conversations[number % len(conversations)]
        said = Message(id=str(number), conversation=where, text=TEXT, actor="U1", is_mention=True)
        assert await bot.adispatch(said) == "handled"

    return awaited(turn)


def theirs(saver: PostgresSaver, conversations: list[str]) -> Batch:
    graph = agent(checkpointer=saver)

    def turn(number: int) -> None:
        config = {"configurable": {"thread_id": conversations[number % len(conversations)]}}
        graph.invoke({"messages": [("user", TEXT)]}, config, durability="sync")

    return blocking(turn)


def row(saver: PostgresSaver, size: int) -> list[object]:
    """The timed turns are shared by several conversations, so that none grows much meanwhile."""
    servers.reset()
    servers.sql("postgres", "TRUNCATE checkpoints, checkpoint_blobs, checkpoint_writes")
    keys = [uuid4().hex for _ in range(max(1, 200 // size))]
    contenders = {"ours": ours(keys), "theirs": theirs(saver, keys)}
    for turns in contenders.values():
        turns(size * len(keys))
    # By their whole names, since chat-sdk's tables begin as ours do.
    names = f"^({'|'.join(servers.our_tables())})$", "^checkpoint"
    space = [servers.sql("postgres", _SPACE.format(name)) for name in names]
    times = interleave(contenders, 3, 10).values()
    return [size, *times, *(f"{each / len(keys) / 2**20:.2f}" for each in space)]


def run() -> None:
    with PostgresSaver.from_conn_string(servers.postgres_url()) as saver:
        saver.setup()
        header = ["Turns so far", "Ours, ms", "PostgresSaver, ms", "Ours, MiB", "Its MiB"]
        table("A turn of a graph: median (p99)", header, (row(saver, size) for size in SIZES))
