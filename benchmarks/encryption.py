"""The turn of ``durable``, inline, with and without a key."""

from collections.abc import Iterator
from typing import Any
from uuid import uuid4

from cryptography.fernet import Fernet
from django.conf import settings

from benchmarks.contenders import TEXT, counted
from benchmarks.timing import Batch, blocking, interleave, table
from chat_state import Channel, Message, StoreConfig, Thread, TranscriptsConfig
from tests.support import backends


def turns(backend: str, keys: list[bytes]) -> Batch:
    store, kept = backends.make_store(backend, uuid4().hex), TranscriptsConfig()
    config: Any = StoreConfig(adapter=store, concurrency="serial", transcripts=kept)
    bot = Channel(uuid4().hex, store=config)

    @bot.on_message
    def turn(thread: Thread, message: Message) -> None:
        thread.set_state(counted(thread.state(), message.id))
        reply = thread.once("model", lambda: TEXT)
        thread.once("post", lambda: "ts")
        thread.transcript.append(reply)

    who: Any = {"conversation": "c", "actor": "U1", "is_mention": True}
    timed = blocking(lambda number: bot.dispatch(Message(id=str(number), text=TEXT, **who)))

    def batch(times: int) -> list[float]:
        settings.CHAT_STATE_ENCRYPTION_KEYS = keys
        return timed(times)

    return batch


def rows() -> Iterator[list[object]]:
    for backend in ("postgres", "redis"):
        both = {"off": turns(backend, []), "on": turns(backend, [Fernet.generate_key()])}
        off, on = interleave(both, rounds=40, size=25).values()
        yield [backend, off, on, f"{on.median / off.median - 1:.0%}"]
    settings.CHAT_STATE_ENCRYPTION_KEYS = []


def run() -> None:
    table("Encryption", ["Store", "Without", "With", "Cost"], rows())
