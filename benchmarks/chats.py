"""A page of chats and a page of history, through the web routes, at two sizes of the store."""

from collections.abc import Iterator
from types import ModuleType
from uuid import uuid4

from django.test import Client, override_settings
from django.urls import path

from benchmarks import servers
from benchmarks.timing import blocking, interleave, table
from chat_state import Channel, StoreConfig, TranscriptsConfig
from chat_state.contrib import web
from chat_state.stores.chat.transcripts import adding
from chat_state.stores.records import Entry
from tests.support import backends

SIZES = (100, 100_000)
TEXT = "a line of ordinary length, " * 6


def site(backend: str, size: int) -> Channel:
    """The actor "many" has so many chats, and "long" has one chat of so many entries."""
    store = backends.make_store(backend, uuid4().hex)
    bot = Channel(uuid4().hex, store=StoreConfig(adapter=store, transcripts=TranscriptsConfig()))

    def entry(actor: str, chat: str, number: int) -> Entry:
        where, user = bot.scope.conversation(web.conversation(actor, chat)), f"web:{actor}"
        role = "assistant" if number % 2 else "user"
        return Entry(where, user, bot.scope.user_ref(user), role, "web", TEXT)

    many = (adding(entry("many", str(n), 0), None, None, "") for n in range(size))
    servers.put_many(store, (write for writes in many for write in writes))
    servers.put_many(store, (adding(entry("long", "c", n), None, None, "")[0] for n in range(size)))
    return bot


def rows(backend: str) -> Iterator[list[object]]:
    urls = ModuleType("urls")
    vars(urls)["urlpatterns"] = [
        path(f"{size}/", web.urls(site(backend, size), identify=lambda r: r.GET["actor"]))
        for size in SIZES
    ]
    client = Client(headers={"Host": "127.0.0.1"})

    def get(address: str) -> None:
        assert len(client.get(address).content) > 50 * 80

    routes = {"50 chats": "chats?actor=many", "100 messages": "ai/c/messages?actor=long"}
    with override_settings(ROOT_URLCONF=urls):
        for name, route in routes.items():
            calls = {
                str(size): blocking(lambda _, address=f"/{size}/{route}": get(address))  # type: ignore[misc]
                for size in SIZES
            }
            yield [backend, name, *interleave(calls, 10, 10).values()]


def run() -> None:
    heads = ["Store", "A page of", *(f"Of {size:,}" for size in SIZES)]
    found = (row for backend in ("postgres", "redis") for row in rows(backend))
    table("Past chats: median (p99) in ms", heads, found)
