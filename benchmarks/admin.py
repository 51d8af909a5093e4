"""The admin's pages on 1,000,000 entries and turns in PostgreSQL, and a retry of 10,000 turns."""

import html
import logging
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from typing import Any

from django.contrib.auth.models import User
from django.test import Client
from django.utils import timezone

from benchmarks import servers
from benchmarks.timers import add_timers
from benchmarks.timing import blocking, interleave, table
from benchmarks.workloads import message, new_store
from chat_state import Channel, StoreConfig, TranscriptsConfig

BASE, DAY, FAILED = "/admin/chat_state/", 86400, 10_000
IS_UP: list[bool] = []
TRIGRAMS = """CREATE EXTENSION pg_trgm;
CREATE INDEX chat_state_entry_text
ON chat_state_transcriptentry USING gin (upper(text) gin_trgm_ops);
ANALYZE"""


def fill() -> None:
    """Over 100 days. What the filters look for is oldest, which is their worst case."""
    store, start = new_store("postgres"), time.time() - 100 * DAY
    config = StoreConfig(adapter=store, transcripts=TranscriptsConfig(retention=365 * DAY))
    channels = [Channel(name, store=config) for name in ("quiet", "busy")]
    for channel in channels:
        channel.chats()  # Rows from before its first use would count as an older release's.
    quiet, busy = (channel.scope for channel in channels)
    rare = {"role": "'tool'", "platform": "'teams'", "text": "'a needle'", "created_at": start}
    servers.fill_entries("postgres", store.key_prefix, quiet, 10, **rare | {"position": "n"})
    at = f"{start} + n * {100 * DAY / 1e6}"
    servers.fill_entries("postgres", store.key_prefix, quiet, 99_990, created_at=at)
    crowd = {"created_at": f"{at} + {10 * DAY}", "role": "(ARRAY['user', 'assistant'])[n % 2 + 1]"}
    crowd |= {"user_id": "n % 20000", "user_ref": "md5((n % 20000)::text)", "platform": "'slack'"}
    crowd |= {"conversation": "n % 60000", "conversation_ref": "md5((n % 60000)::text)"}
    servers.fill_entries("postgres", store.key_prefix, busy, 900_000, **crowd)
    servers.sql("postgres", "VACUUM ANALYZE")


def leave_an_outage() -> None:
    """10,000 failed turns in 2,000 conversations, among 1,000,000 timers with one each."""
    channel = Channel(
        "down", store=StoreConfig(adapter=new_store("postgres"), concurrency="serial")
    )
    add_timers(channel)
    channel.on_message(lambda thread, message: IS_UP or int("overloaded"))
    for number in range(FAILED):
        with suppress(ValueError):
            channel.dispatch(message(number, f"c{number % 2000}"))
    servers.sql("postgres", "VACUUM ANALYZE")


def retry_all(client: Client) -> Iterator[list[object]]:
    def link(page: Any, pattern: str) -> str:
        return html.unescape(re.findall(f'="([^"]*{pattern}[^"]*)"', page.content.decode())[0])

    form = client.get(link(client.get(f"{BASE}turn/?q=overloaded"), r"retry/\?all"))
    IS_UP.append(True)
    started = time.monotonic()
    after = client.post(link(form, r"retry/\?all"), follow=True)
    yield ["Retry all, until the next page is shown", f"{(time.monotonic() - started) * 1000:.0f}"]
    while (
        b"Finished, stopped or erased</th><td>10,000<"
        not in client.get(link(after, "/batch/")).content
    ):
        time.sleep(1)
    yield ["Retry all, until all are answered", f"{(time.monotonic() - started) * 1000:.0f}"]


def run() -> None:
    logging.disable()
    fill()
    leave_an_outage()
    client = Client(HTTP_HOST="127.0.0.1")
    client.force_login(User.objects.create_superuser("bench"))
    pages = {
        "the list": "",
        "the list, page 100": "?p=100",
        "history of a user with 100,000 entries": "chat/?user=u",
        "by that user": "?user=u",
        "by conversation": "?conversation=c",
        "by channel": "?channel=quiet",
        "by a common platform": "?platform=web",
        "by a rare platform": "?platform=teams",
        "by a common role": "?role=user",
        "by a rare role": "?role=tool",
        "by date": f"?date={timezone.localdate() - timedelta(days=95)}",
        "by common text": "?q=ordinary",
        "search for a user": "?q=u",
        "by rare text": "?q=needle",
    }
    pages = {f"Entries: {name}": f"transcriptentry/{query}" for name, query in pages.items()}
    pages |= {
        "Overview": "overview/",
        "Turns": "turn/",
        "Turns: failed, by their error": "turn/?status=failed&q=overloaded",
        "Turns: timers": "turn/?status=pending",
        "Conversations": "conversation/",
        "A conversation with 100,000 entries": "conversation/open/?channel=quiet&key=c",
        "A conversation with failed turns": "conversation/open/?channel=down&key=c1",
        "Locks": "lock/",
    }

    def row(name: str, query: str) -> list[object]:
        def get(number: int) -> None:
            page = client.get(BASE + query)
            assert page.status_code == 200
            assert (
                "entry" not in query or b"ordinary" in page.content or b"a needle" in page.content
            )

        return [name, f"{interleave({name: blocking(get)}, 7, 1)[name].median:.0f}"]

    rows = [row(*each) for each in pages.items()]
    servers.sql("postgres", TRIGRAMS)
    rows.append(row("Entries: by rare text, with the trigram index", "transcriptentry/?q=needle"))
    servers.sql("postgres", "DROP INDEX chat_state_entry_text")
    rows += retry_all(client)
    table("The admin on 1,000,000 rows: median in ms, rendering included", ["Page", "ms"], rows)
