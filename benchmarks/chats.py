"""A page of chats and a page of history, through the web routes, at two sizes of the store.

And the memory that a file takes on its way in and out.
"""

import os
import tracemalloc
from collections.abc import Iterator
from tempfile import TemporaryFile
from time import perf_counter
from types import ModuleType
from typing import Any
from uuid import uuid4

from django.core.files.uploadedfile import SimpleUploadedFile
from django.test import Client, override_settings
from django.test.client import BOUNDARY, MULTIPART_CONTENT, encode_multipart
from django.urls import path

from benchmarks import servers
from benchmarks.timing import blocking, interleave, table
from chat_state import Channel, StoreConfig, TranscriptsConfig
from chat_state.contrib import web
from chat_state.stores.chat.transcripts import adding
from chat_state.stores.records import Entry
from tests.support import backends

SIZES, FILE_SIZE = (100, 100_000), 20 * 2**20
TEXT = "a line of ordinary length, " * 6


def site(backend: str, size: int) -> Channel:
    """The actor "many" has so many chats, and "long" has one chat of so many entries."""
    store = backends.make_store(backend, uuid4().hex)
    bot = Channel(uuid4().hex, store=StoreConfig(adapter=store, transcripts=TranscriptsConfig()))
    store.storage.conversion.complete(bot.scope)  # While it is empty, as migrate would.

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
        response = client.get(address)
        assert len(response.content) > 50 * 80, response.content

    routes = {"50 chats": "chats?actor=many", "100 messages": "ai/c/messages?actor=long"}
    with override_settings(ROOT_URLCONF=urls):
        for name, route in routes.items():
            calls = {
                str(size): blocking(lambda _, address=f"/{size}/{route}": get(address))  # type: ignore[misc]
                for size in SIZES
            }
            yield [backend, name, *interleave(calls, 10, 10).values()]


def file_row(backend: str) -> list[object]:
    """The body comes from a file, as from a socket, so only the server's memory is counted."""
    urls = ModuleType("urls")
    vars(urls)["urlpatterns"] = [path("", web.urls(site(backend, 0), identify=lambda r: "ann"))]
    client, row = Client(headers={"Host": "127.0.0.1"}), list[object]([backend])
    form = encode_multipart(BOUNDARY, {"file": SimpleUploadedFile("a", os.urandom(FILE_SIZE))})
    address = ""

    def upload() -> None:
        nonlocal address
        body.seek(0)
        given: dict[str, Any] = {"CONTENT_LENGTH": len(form), "wsgi.input": body}
        response = client.generic("POST", "/chats/c/files", "x", MULTIPART_CONTENT, **given)
        address = response.json()["url"]

    def download() -> None:
        assert sum(map(len, client.get(address))) == FILE_SIZE

    with override_settings(ROOT_URLCONF=urls), TemporaryFile() as body:
        body.write(form)
        for work in (upload, download):
            work()
            began = perf_counter()
            work()
            seconds = perf_counter() - began
            tracemalloc.start()
            work()
            row += [f"{seconds:.2f}", f"{tracemalloc.get_traced_memory()[1] / 2**20:.1f}"]
            tracemalloc.stop()
    return row


def run() -> None:
    heads = ["Store", "A page of", *(f"Of {size:,}" for size in SIZES)]
    found = (row for backend in ("postgres", "redis") for row in rows(backend))
    table("Past chats: median (p99) in ms", heads, found)
    heads = ["Store", "Upload, s", "Its MiB", "Download, s", "Its MiB"]
    table("A file of 20 MiB", heads, map(file_row, ("postgres", "redis")))
