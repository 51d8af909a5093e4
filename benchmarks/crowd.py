"""Many conversations at once, each with a slow model call, beside Procrastinate and DBOS."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from statistics import median
from uuid import uuid4

import psycopg

from benchmarks.contenders import TABLES
from benchmarks.crowd_contenders import CONTENDERS
from benchmarks.timing import table
from tests.support import backends

RUNS, MOST_RUNS = 3, 20
DISTURBED_AFTER = 5.0
Result = tuple[float, float, float, int]
CONNECTIONS = "SELECT count(*) FROM pg_stat_activity WHERE datname = %s"


def answer(name: str, size: int) -> Result:
    """One run, in a new database: seconds, CPU ms a turn, and the peaks of MiB and connections."""
    database, most = f"crowd_{uuid4().hex}", 0
    url = f"{backends.urls['postgres'].rpartition('/')[0]}/{database}"
    env = {k: v for k, v in os.environ.items() if k != "DJANGO_SETTINGS_MODULE"}
    with psycopg.connect(backends.urls["postgres"], autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {database}")
        with psycopg.connect(url) as connection:
            connection.execute(TABLES)
        command = [sys.executable, "-m", "benchmarks.crowd_contenders", name, str(size), url]
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=env) as process:
            while process.returncode is None:
                [(count,)] = admin.execute(CONNECTIONS, [database])
                most = max(most, count)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.1)
            seconds, cpu, memory = json.loads(process.communicate()[0].splitlines()[-1])
        admin.execute(f"DROP DATABASE {database} WITH (FORCE)")
    return seconds, cpu, memory, most


def undisturbed(name: str, runs: list[Result]) -> list[Result]:
    """Procrastinate's server is sometimes busy for 10 s more, by chance. Such a run is left out."""
    return [run for run in runs if name != "Procrastinate" or run[0] < DISTURBED_AFTER]


def rows() -> Iterator[list[object]]:
    cases = [*((name, 1000) for name in CONTENDERS), ("Ours", 10_000)]
    results: dict[tuple[str, int], list[Result]] = {case: [] for case in cases}
    for _ in range(MOST_RUNS):
        for case, so_far in results.items():
            if len(undisturbed(case[0], so_far)) < RUNS:
                so_far.append(answer(*case))
    for (name, size), every_run in results.items():
        runs = undisturbed(name, every_run) or every_run
        seconds, cpu, memory, connections = zip(*runs, strict=True)
        spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
        yield [
            name,
            f"{size:,}",
            f"{median(seconds):.2f}",
            spread,
            f"{median(cpu):.2f}",
            f"{max(memory):.0f}",
            max(connections),
        ]


def run() -> None:
    heads = ["", "Conversations", "Median of 3 runs, s", "Their range", "CPU ms a turn"]
    table("A crowd, with a model call of 2 s", [*heads, "MiB", "Connections"], rows())
