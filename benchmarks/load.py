"""Throughput by processes, the wait for a Celery worker, and the bytes that a turn leaves."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from time import monotonic, sleep
from typing import Any

from celery import Celery
from django.db import connections

from benchmarks import servers
from benchmarks.timing import Timing, table
from benchmarks.workloads import bot, converse, message, new_store
from chat_state import Channel, StoreConfig
from chat_state.runtime import registry
from tests.support import backends, sites
from tests.support.processes import Children, Tape

SECONDS, TURNS = 3, 3000
STORES = ("postgres", "redis")


def throughput(children: Children, backend: str) -> Iterator[str]:
    channel = bot(new_store(backend), converse)

    def send(process: int, barrier: Any) -> int:
        barrier.wait()
        started, sent = monotonic(), 0
        while monotonic() - started < SECONDS:
            channel.dispatch(message(int(started * 1e9) + sent, f"c{process}"))
            sent += 1
        return sent

    for processes in (1, 2, 4):
        yield f"{sum(children.race(processes, send)) / SECONDS:.0f}"


def celery_wait(folder: Path, backend: str) -> list[Timing]:
    store, tape, broker = (
        new_store(backend),
        Tape(folder / backend),
        backends.urls["redis"][:-1] + "9",
    )
    database = connections["postgres"].settings_dict | {"CONN_MAX_AGE": 600}
    settings: dict[str, object] = {"CELERY_BROKER_URL": broker, "DATABASES": {"default": database}}
    settings["CELERY_DB_REUSE_MAX"] = 1000
    bots = {"bot": ("celery", {"concurrency": "serial"})}
    registry.channels.pop("bot", None)
    channel = Channel(
        "bot", delivery="celery", store=StoreConfig(adapter=store, concurrency="serial")
    )
    channel.on_message(converse)
    answered, started = [], []
    with Children(Path(tempfile.mkdtemp(dir=folder))) as children, Celery(broker=broker):
        env = sites.project(backend, store, tape, bots, **settings)
        sites.celery(children, "tests.project.celery", env, *sites.WORKER, "-c", "2")
        for number in range(320):
            before = monotonic()
            channel.dispatch(message(number, f"c{number}"))
            answered.append(monotonic() - before)
            sleep(0.03)  # So that this measures an idle worker, and no queue.
            started.append(tape.wait_for("start", number + 1)[-1][3] - before)
    return [Timing.of(answered[20:]), Timing.of(started[20:])]


def size(backend: str) -> int:
    if backend == "redis":
        return int(servers.redis().info("memory")["used_memory"])
    servers.sql(backend, "VACUUM FULL")
    tables = "FROM pg_class WHERE relkind = 'r' AND relname LIKE 'chat_state_%'"
    return int(servers.sql(backend, f"SELECT sum(pg_total_relation_size(oid)) {tables}"))


def stored(backend: str) -> Iterator[str]:
    for channel in (bot(new_store(backend)), bot(new_store(backend), converse, history=10**6)):
        before = size(backend)
        for number in range(TURNS):
            channel.dispatch(message(number))
        yield f"{(size(backend) - before) / TURNS:.0f}"


def run() -> None:
    with tempfile.TemporaryDirectory() as folder, Children(Path(folder)) as children:
        table(
            "Turns a second, with state and transcript, by processes",
            ["Store", "1", "2", "4"],
            ([backend, *throughput(children, backend)] for backend in backends.DURABLE),
        )
        table(
            "Celery delivery: median (p99) in ms",
            ["Store", "dispatch returns", "handler starts"],
            ([backend, *celery_wait(Path(folder), backend)] for backend in STORES),
        )
    table(
        "Bytes stored for each finished turn, with indexes",
        ["Store", "Without transcripts", "With two entries of 162 characters"],
        ([backend, *stored(backend)] for backend in STORES),
    )
