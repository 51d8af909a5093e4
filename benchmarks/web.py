"""The web chat on uvicorn: a chunk's way to its reader, and the cost of streams that are idle."""

import asyncio
import json
import os
import tempfile
import time
from pathlib import Path
from uuid import uuid4

from aiohttp import ClientResponse, ClientSession, ClientTimeout, TCPConnector

from benchmarks import servers
from benchmarks.timing import Timing, table
from tests.support import backends, sites
from tests.support.processes import Children

CSRF_HEADERS = {"X-CSRFToken": "a" * 32, "Cookie": f"csrftoken={'a' * 32}"}
_SITE = "benchmarks.web_site"
_PIECES, _STREAMS, _IDLE = 500, 1000, 20


def run() -> None:
    rows = []
    for backend in ("postgres", "redis"):
        own = {"INSTALLED_APPS": ["chat_state"], "MIDDLEWARE": []}
        env = backends.child_environment(backend, uuid4().hex, ROOT_URLCONF=_SITE, **own)
        with tempfile.TemporaryDirectory() as folder, Children(Path(folder)) as children:
            other, one = (sites.uvicorn(children, f"{_SITE}:application", env) for _ in range(2))
            rows.append([backend, *asyncio.run(_measure(backend, one, other, children))])
    header = ["Store", "In one process, ms", "Across two, ms", "Connections", "Calls a second"]
    table(f"Web chat: median (p99), and {_STREAMS:,} idle streams", [*header, "CPU", "MiB"], rows)


async def _measure(backend: str, one: str, other: str, children: Children) -> list[object]:
    options = {"connector": TCPConnector(limit=0), "timeout": ClientTimeout(total=None)}
    async with ClientSession(headers=CSRF_HEADERS, **options) as session:  # type: ignore[arg-type]
        message = {"id": "1", "role": "user", "parts": [{"type": "text", "text": str(_PIECES)}]}
        near = await session.post(f"{one}chat/ai", json={"id": "c", "messages": [message]})
        far = await session.get(f"{other}chat/ai/c/stream")
        delays = await asyncio.gather(_delays(near), _delays(far))
        children.kill(children._started[0])
        opening = asyncio.Semaphore(10)

        async def open_page(number: int) -> ClientResponse:
            async with opening:
                response = await session.get(f"{one}chat/widget/{number}/events")
                assert b"data: " in await response.content.readline()
                return response

        pages = await asyncio.gather(*map(open_page, range(_STREAMS)))
        # The connections that opened them go when idle, and PostgreSQL's counts lag by up to 10 s.
        await asyncio.sleep(12)
        idle = await asyncio.to_thread(_idle_cost, backend, children.last.pid)
        assert not any(page.content.at_eof() for page in pages)
        return [*delays, *idle]


async def _delays(response: ClientResponse) -> Timing:
    delays = []
    async for line in response.content:
        if b"text-delta" in line:
            delays += [time.time() - float(at) for at in json.loads(line[6:])["delta"].split()]
    assert len(delays) == _PIECES
    return Timing.of(delays)


def cpu_seconds(pid: int) -> float:
    """What all threads of that process have used so far."""
    ticks = sum(map(int, Path(f"/proc/{pid}/stat").read_text().split()[13:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


def _idle_cost(backend: str, pid: int) -> list[object]:
    """By the server's own counts, and the kernel's."""

    def counts() -> tuple[float, float]:
        percent = cpu_seconds(pid) * 100
        if backend == "redis":
            return servers.redis().info("commandstats")["cmdstat_evalsha"]["calls"], percent
        commits = "SELECT xact_commit FROM pg_stat_database WHERE datname = current_database()"
        return servers.sql("postgres", commits), percent

    before = counts()
    time.sleep(_IDLE)
    calls, percent = ((new - old) / _IDLE for new, old in zip(counts(), before, strict=True))
    others = "SELECT count(*) - 1 FROM pg_stat_activity WHERE backend_type = 'client backend'"
    is_redis = backend == "redis"
    connections = (
        len(servers.redis().client_list()) - 1 if is_redis else servers.sql(backend, others)
    )
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return [connections, f"{calls:.0f}", f"{percent:.0f}%", pages // 256]
