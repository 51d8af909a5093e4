"""The admin's transcript pages on 1,000,000 entries in PostgreSQL."""

import time
from datetime import timedelta

from django.contrib.auth.models import User
from django.test import Client
from django.utils import timezone

from benchmarks import servers
from benchmarks.timing import blocking, interleave, table
from benchmarks.workloads import new_store
from chat_state import Channel, StoreConfig, TranscriptsConfig

DAY = 86400
TRIGRAMS = """CREATE EXTENSION pg_trgm;
CREATE INDEX chat_state_entry_text
ON chat_state_transcriptentry USING gin (upper(text) gin_trgm_ops);
ANALYZE"""


def fill() -> None:
    """Over 100 days. What the filters look for is oldest, which is their worst case."""
    store, start = new_store("postgres"), time.time() - 100 * DAY
    config = StoreConfig(adapter=store, transcripts=TranscriptsConfig(retention=365 * DAY))
    quiet, busy = (Channel(name, store=config).scope for name in ("quiet", "busy"))
    rare = {"role": "'tool'", "platform": "'teams'", "text": "'a needle'", "created_at": start}
    servers.fill_entries("postgres", store.key_prefix, quiet, 10, **rare | {"position": "n"})
    at = f"{start} + n * {100 * DAY / 1e6}"
    servers.fill_entries("postgres", store.key_prefix, quiet, 99_990, created_at=at)
    crowd = {"created_at": f"{at} + {10 * DAY}", "role": "(ARRAY['user', 'assistant'])[n % 2 + 1]"}
    crowd |= {"user_id": "n % 20000", "user_ref": "md5((n % 20000)::text)", "platform": "'slack'"}
    crowd |= {"conversation": "n % 60000", "conversation_ref": "md5((n % 60000)::text)"}
    servers.fill_entries("postgres", store.key_prefix, busy, 900_000, **crowd)
    servers.sql("postgres", "VACUUM ANALYZE")


def run() -> None:
    fill()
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
        "by rare text": "?q=needle",
    }

    def row(name: str, query: str) -> list[object]:
        def get(number: int) -> None:
            page = client.get(f"/admin/chat_state/transcriptentry/{query}").content
            assert b"ordinary" in page or b"a needle" in page

        return [name, f"{interleave({name: blocking(get)}, 7, 1)[name].median:.0f}"]

    rows = [row(*each) for each in pages.items()]
    servers.sql("postgres", TRIGRAMS)
    rows.append(row("by rare text, with the trigram index", "?q=needle"))
    servers.sql("postgres", "DROP INDEX chat_state_entry_text")
    table("The admin on 1,000,000 entries: median in ms, rendering included", ["Page", "ms"], rows)
