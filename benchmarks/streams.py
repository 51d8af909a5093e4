"""Many answers at once from one uvicorn: the README's agent, and plain pydantic-ai."""

import asyncio
import json
import tempfile
from collections.abc import Awaitable, Callable, Iterator, Mapping
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple
from uuid import uuid4

from aiohttp import ClientSession, ClientTimeout, TCPConnector

from benchmarks.streams_model import ANSWER, SECONDS, TOKENS
from benchmarks.timing import table
from benchmarks.web import CSRF_HEADERS, cpu_seconds
from tests.support import backends, sites
from tests.support.processes import Children
from tests.support.servers import free_port

_CROWDS, _RUNS, _WARM_UP = (100, 200), 3, 5
_SITE = "benchmarks.streams_site"
_QUESTION = "Where is my order?"

Client = Callable[[ClientSession, dict[str, str]], Awaitable[str]]
"""Asks one question with these headers, and gives the answer as it has arrived."""


class Server(NamedTuple):
    url: str
    pid: int


class Run(NamedTuple):
    seconds: float
    cpu_ms_an_answer: float


def run() -> None:
    with tempfile.TemporaryDirectory() as folder, Children(Path(folder)) as children:
        ours, plain = start_servers(children)
        contenders = {
            "Ours, `useChat`": (ours, use_chat),
            "Ours, the widget": (ours, widget),
            "Plain pydantic-ai": (plain, use_chat),
        }
        for server, client in contenders.values():
            measure(server, client, _WARM_UP)
        rows = [row for chats in _CROWDS for row in _compare(contenders, chats)]
    header = ["", "Chats", f"Median of {_RUNS} runs, s", "Their range", "CPU ms an answer"]
    table(f"Streamed answers of {TOKENS} tokens in {SECONDS:g} s", header, rows)


def start_servers(children: Children) -> tuple[Server, Server]:
    """Ours and the plain one, which share one mock model."""
    own = {"INSTALLED_APPS": ["chat_state"], "MIDDLEWARE": []}
    env, port = (
        backends.child_environment("postgres", uuid4().hex, ROOT_URLCONF=_SITE, **own),
        free_port(),
    )
    children.start("-m", "benchmarks.streams_model", str(port), env=env)
    model = sites.wait_for_site(f"http://127.0.0.1:{port}/v1", children.last)
    env |= {"OPENAI_BASE_URL": model, "OPENAI_API_KEY": "none"}

    def start(module: str) -> Server:
        return Server(sites.uvicorn(children, f"{module}:application", env), children.last.pid)

    return start(_SITE), start("benchmarks.streams_plain")


def _compare(contenders: Mapping[str, tuple[Server, Client]], chats: int) -> Iterator[list[object]]:
    runs: dict[str, list[Run]] = {name: [] for name in contenders}
    for _ in range(_RUNS):
        for name, (server, client) in contenders.items():
            runs[name].append(measure(server, client, chats))
    for name, own in runs.items():
        seconds, cpu = zip(*own, strict=True)
        spread = f"{min(seconds):.1f} to {max(seconds):.1f}"
        yield [name, chats, f"{median(seconds):.1f}", spread, f"{median(cpu):.0f}"]


def measure(server: Server, client: Client, chats: int) -> Run:
    """From the first request to the end of the last answer. Each chat has a new user."""

    async def ask_all() -> list[str]:
        connector, timeout = TCPConnector(limit=0), ClientTimeout(total=300)
        async with ClientSession(
            server.url, connector=connector, timeout=timeout, raise_for_status=True
        ) as session:
            users = (CSRF_HEADERS | {"X-User": uuid4().hex} for _ in range(chats))
            return await asyncio.gather(*(client(session, headers) for headers in users))

    started, cpu_before = perf_counter(), cpu_seconds(server.pid)
    answers = asyncio.run(ask_all())
    seconds, cpu = perf_counter() - started, cpu_seconds(server.pid) - cpu_before
    broken = [answer for answer in answers if answer.split() != ANSWER.split()]
    assert not broken, f"{len(broken)} answers are not whole, such as {broken[0]!r}"
    return Run(seconds, cpu * 1000 / chats)


async def use_chat(session: ClientSession, headers: dict[str, str]) -> str:
    message = {"id": "1", "role": "user", "parts": [{"type": "text", "text": _QUESTION}]}
    body = {"id": "c", "messages": [message], "trigger": "submit-message"}
    async with session.post("/chat/ai", json=body, headers=headers) as response:
        lines = (await response.read()).splitlines()
    events = json.loads(b"[%b]" % b",".join(e[6:] for e in lines if e.startswith(b"data: {")))
    assert events[-1]["type"] == "finish", events[-1]
    return "".join(event["delta"] for event in events if event["type"] == "text-delta")


async def widget(session: ClientSession, headers: dict[str, str]) -> str:
    """As a page does, it opens its stream and then sends."""
    blocks: list[Any] = []
    async with session.get("/chat/widget/c/events", headers=headers) as response:
        message = {"id": "1", "text": _QUESTION}
        async with session.post("/chat/widget/c/send", json=message, headers=headers) as sent:
            await sent.read()
        async for line in response.content:
            if not line.startswith(b"data: "):
                continue
            event = json.loads(line[6:])
            for item in event["changed"]:
                if item["key"].startswith("bot:"):
                    blocks[item["kept"] :] = item["blocks"]
            if blocks and event["status"]["state"] in ("ended", "failed"):
                break
    return " ".join("".join(children) for _tag, _attributes, *children in blocks)
