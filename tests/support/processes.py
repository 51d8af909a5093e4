"""Real processes for tests: forked with a function to run, or started from a command."""

import json
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from django.db import connections

from chat_state.testing.helpers import wait_until

ROOT = Path(__file__).parents[2]
FORK = multiprocessing.get_context("fork")


class Tape:
    """A log that all processes append to. It outlives a SIGKILL, and is in true order.

    A write that crosses a page can be seen, or killed, half done. So each entry is marked at both
    ends, and only whole ones are read.
    """

    def __init__(self, path: Path | str) -> None:
        self.path, self._position = Path(path), 0
        self.path.touch()

    def add(self, *entry: Any) -> None:
        with self.path.open("ab", buffering=0) as file:
            file.write(f"\t{json.dumps(entry)}\n".encode())

    def read(self, kind: str | None = None) -> list[list[Any]]:
        entries = _whole_entries(self.path.read_bytes())
        return entries if kind is None else [rest for first, *rest in entries if first == kind]

    def read_on(self) -> list[list[Any]]:
        """The entries since the last call."""
        with self.path.open("rb") as file:
            file.seek(self._position)
            written = file.read()
        self._position += written.rfind(b"\n") + 1
        return _whole_entries(written)

    def wait_for(self, kind: str, count: int = 1, timeout: float = 60) -> list[list[Any]]:
        wait_until(lambda: len(self.read(kind)) >= count, timeout)
        return self.read(kind)


def _whole_entries(written: bytes) -> list[list[Any]]:
    return [json.loads(entry) for entry in re.findall(rb"\t([^\t\n]*)\n", written)]


class Child:
    def __init__(self, work: Callable[[], Any]) -> None:
        from chat_state.stores.database.side_connections import side_connections

        self._receiver, sender = FORK.Pipe(duplex=False)

        def run() -> None:
            try:
                sender.send((True, work()))
            except BaseException:
                sender.send((False, traceback.format_exc()))
            os._exit(0)

        connections.close_all()
        side_connections.close_idle()
        self.process = FORK.Process(target=run)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self.process.start()
        sender.close()

    def signal(self, number: int) -> None:
        assert self.process.pid
        os.kill(self.process.pid, number)

    def result(self) -> Any:
        succeeded, value = self._receiver.recv()
        self.process.join()
        assert succeeded, value
        return value

    def was_killed(self) -> bool:
        self.process.join()
        return self.process.exitcode == -signal.SIGKILL


def die() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def freeze() -> None:
    os.kill(os.getpid(), signal.SIGSTOP)


class Children:
    """Ends all that it started."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._forked: list[Child] = []
        self._started: list[subprocess.Popen[bytes]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        for child in self._forked:
            child.process.kill()
            child.process.join()
        self.kill_all()

    def fork(self, work: Callable[[], Any]) -> Child:
        self._forked.append(Child(work))
        return self._forked[-1]

    def race(self, count: int, work: Callable[[int, Any], Any]) -> list[Any]:
        """``work`` gets its process's number and a barrier that all of them share."""
        barrier = FORK.Barrier(count, timeout=60)
        racers = [self.fork(lambda n=n: work(n, barrier)) for n in range(count)]  # type: ignore[misc]
        return [racer.result() for racer in racers]

    def start(
        self, *command: str, env: dict[str, str], cwd: Path = ROOT
    ) -> "subprocess.Popen[bytes]":
        """Runs ``python`` with these arguments, in a process group of its own."""
        with (self._folder / f"{len(self._started)}.log").open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, *command],
                env=env,
                cwd=cwd,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._started.append(process)
        return process

    @property
    def last(self) -> "subprocess.Popen[bytes]":
        return self._started[-1]

    def kill(self, process: "subprocess.Popen[bytes]") -> None:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def kill_all(self) -> None:
        for process in self._started:
            self.kill(process)

    def terminate_all(self) -> None:
        for process in self._started:
            process.terminate()

    def logs(self) -> str:
        return "".join(log.read_text() for log in self._folder.glob("*.log"))
