"""One serial turn on us, DBOS and Procrastinate, each in its own processes and database.

The turn has deduplication, a JSON state to read and write, two durable steps and two history rows.
"""

import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from importlib.metadata import version
from statistics import median
from uuid import uuid4

import psycopg

from benchmarks.contenders import CONTENDERS, TABLES
from benchmarks.timing import table
from tests.support import backends

RUNS, ROUNDS, PER_ROUND = 3, 15, 5


class Race:
    """Hears the contenders' marks, and hands them events."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack, self._marks = stack, dict[tuple[str, str], float]()
        self._inbox = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        self._inbox.bind(f"{stack.enter_context(tempfile.TemporaryDirectory())}/marks")
        self._inbox.settimeout(90)
        self._server = backends.urls["postgres"].rpartition("/")[0]
        self._admin = stack.enter_context(
            psycopg.connect(backends.urls["postgres"], autocommit=True)
        )
        self._fronts: dict[str, subprocess.Popen[str]] = {}

    def enter(self, name: str) -> None:
        database = f"race_{uuid4().hex}"
        self._admin.execute(f"CREATE DATABASE {database}")
        with psycopg.connect(url := f"{self._server}/{database}") as connection:
            connection.execute(TABLES)
        env = {k: v for k, v in os.environ.items() if k != "DJANGO_SETTINGS_MODULE"}
        env |= {"MARKS": self._inbox.getsockname(), "URL": url, "BROKER": backends.urls["redis"]}
        for role in ["worker"] * CONTENDERS[name].has_worker + ["front"]:
            command = [sys.executable, "-m", "benchmarks.contenders", name, role]
            process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                env=env | {"C_FORCE_ROOT": "1", "PYTHONWARNINGS": "ignore"},
                text=True,
                start_new_session=True,
            )
            self._stack.callback(process.communicate)
            self._stack.callback(os.killpg, process.pid, 9)
            self._fronts[name] = process
            self._time_of("ready", name + role)
        for _ in range(20):
            self.turn(name)

    def turn(self, name: str) -> float:
        """The milliseconds from the accepting call to the commit that finishes the turn."""
        time.sleep(random.uniform(0.01, 0.02))  # So that it finds an idle worker.
        print(event := uuid4().hex, file=self._fronts[name].stdin, flush=True)
        return 1000 * (self._time_of("done", event) - self._time_of("accept", event))

    def commits(self, name: str) -> int:
        """The transactions of one turn that wrote anything."""
        before = self._next_transaction()
        for _ in range(20):
            self.turn(name)
        return round((self._next_transaction() - before) / 20)

    def _next_transaction(self) -> int:
        [(id_,)] = self._admin.execute("SELECT pg_snapshot_xmax(pg_current_snapshot())::text")
        return int(id_)

    def _time_of(self, *mark: str) -> float:
        while mark not in self._marks:
            kind, event, at = json.loads(self._inbox.recv(4096))
            self._marks[kind, event] = at
        return self._marks[mark[0], mark[1]]


def rows(race: Race) -> Iterator[list[object]]:
    medians: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    for _ in range(RUNS):
        times: dict[str, list[float]] = {name: [] for name in CONTENDERS}
        for _ in range(ROUNDS):
            for name in random.sample(list(CONTENDERS), len(CONTENDERS)):
                times[name] += [race.turn(name) for _ in range(PER_ROUND)]
        for name, runs in medians.items():
            runs.append(median(times[name]))
    for name, runs in medians.items():
        yield [
            name,
            f"{median(runs):.1f}",
            f"{min(runs):.1f} to {max(runs):.1f}",
            race.commits(name),
        ]


def run() -> None:
    with ExitStack() as stack:
        race = Race(stack)
        for name in CONTENDERS:
            race.enter(name)
        title = (
            f"One turn, beside DBOS {version('dbos')} and Procrastinate {version('procrastinate')}"
        )
        table(title, ["", "Median of 3 runs, ms", "Their range", "Commits"], rows(race))
