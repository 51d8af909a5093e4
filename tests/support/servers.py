"""Throwaway servers on loopback, each with a folder and a port of its own."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar, Self


def program(name: str) -> str | None:
    """Debian keeps servers off an ordinary user's PATH."""
    postgres = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    folders = [os.environ.get("PATH", ""), "/usr/sbin", *map(str, postgres)]
    return shutil.which(name, path=os.pathsep.join(folders))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


class Server:
    programs: ClassVar[tuple[str, ...]]
    driver: ClassVar[str]
    stop_signal: ClassVar = signal.SIGKILL

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="chat-state-"))
        self.port = free_port()
        self._process: subprocess.Popen[bytes] | None = None
        # These servers refuse to run as root.
        self._as: dict[str, Any] = {"user": "nobody"} if os.geteuid() == 0 else {}
        if self._as:
            shutil.chown(self.folder, "nobody")

    @classmethod
    def missing(cls) -> str | None:
        absent = [name for name in cls.programs if not program(name)]
        absent += [] if find_spec(cls.driver) else [cls.driver]
        return f"needs {', '.join(absent)}" if absent else None

    def __enter__(self) -> Self:
        try:
            self.prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *details: object) -> None:
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    def prepare(self) -> None:
        pass

    def command(self) -> list[str]:
        raise NotImplementedError

    def is_ready(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def start(self) -> None:
        name, *arguments = self.command()
        with (self.folder / "log").open("ab") as log:
            self._process = subprocess.Popen(
                [program(name) or name, *arguments],
                cwd=self.folder,
                stdout=log,
                stderr=log,
                **self._as,
            )
        deadline = time.monotonic() + 60
        while not self.is_ready():
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{name} did not start:\n{(self.folder / 'log').read_text()}")
            time.sleep(0.02)

    def stop(self) -> None:
        """As in a crash: the server gets no chance to save anything."""
        if self._process:
            self.send_signal(self.stop_signal)
            self._process.wait()

    def send_signal(self, number: int) -> None:
        assert self._process
        self._process.send_signal(number)

    def run(
        self, name: str, *arguments: str, check: bool = True
    ) -> "subprocess.CompletedProcess[str]":
        command = [program(name) or name, *arguments]
        done = subprocess.run(
            command, cwd=self.folder, capture_output=True, text=True, check=False, **self._as
        )
        if check and done.returncode:
            raise RuntimeError(f"{name} failed:\n{done.stdout}{done.stderr}")
        return done


class Postgres(Server):
    programs = ("initdb", "postgres", "pg_isready")
    driver = "psycopg"
    stop_signal = signal.SIGQUIT

    @property
    def url(self) -> str:
        return f"postgres://postgres@127.0.0.1:{self.port}/postgres"

    def prepare(self) -> None:
        self.run("initdb", "-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "-N")

    def command(self) -> list[str]:
        return ["postgres", "-D", "data", "-p", str(self.port), "-h", "127.0.0.1", "-k", ""]

    def is_ready(self) -> bool:
        where = ("-h", "127.0.0.1", "-p", str(self.port), "-U", "postgres")
        return self.run("pg_isready", *where, check=False).returncode == 0


class MariaDB(Server):
    """With the worst defaults in the wild: latin1, and a time zone that is not UTC."""

    programs = ("mariadb-install-db", "mariadbd")
    driver = "MySQLdb"

    @property
    def url(self) -> str:
        return f"mysql://root@127.0.0.1:{self.port}/test"

    def _options(self) -> list[str]:
        # In a shared folder, each server that starts deletes the others' temporary tables.
        folders = [f"--datadir={self.folder}/data", f"--tmpdir={self.folder}"]
        return ["--no-defaults", *folders, "--innodb-log-file-size=32M"]

    def prepare(self) -> None:
        self.run("mariadb-install-db", *self._options(), "--auth-root-authentication-method=normal")

    def command(self) -> list[str]:
        where = [f"--port={self.port}", "--bind-address=127.0.0.1", f"--socket={self.folder}/sock"]
        odd = ["--character-set-server=latin1", "--default-time-zone=+05:00"]
        return ["mariadbd", *self._options(), *where, *odd]

    def is_ready(self) -> bool:
        if not super().is_ready():
            return False
        with socket.create_connection(("127.0.0.1", self.port), timeout=60) as probe:
            return bool(probe.recv(1))


class Redis(Server):
    programs = ("redis-server",)
    driver = "django_redis"

    def __init__(self, *options: str) -> None:
        super().__init__()
        self._options = options or ("--appendonly", "yes", "--appendfsync", "always")

    @property
    def url(self) -> str:
        return f"redis://127.0.0.1:{self.port}/0"

    def command(self) -> list[str]:
        where = ["--port", str(self.port), "--bind", "127.0.0.1"]
        return ["redis-server", *where, "--save", "", *self._options]

    def is_ready(self) -> bool:
        if not super().is_ready():
            return False
        with socket.create_connection(("127.0.0.1", self.port)) as probe:
            probe.sendall(b"PING\r\n")
            return probe.recv(5) == b"+PONG"


class Sentinel(Redis):
    """Watches ``primary`` under the name "main", and fails over only when it is told to."""

    def __init__(self, primary: Redis) -> None:
        super().__init__()
        self._primary = primary

    def prepare(self) -> None:
        (self.folder / "conf").write_text(f"sentinel monitor main 127.0.0.1 {self._primary.port} 1")
        (self.folder / "conf").chmod(0o666)

    def command(self) -> list[str]:
        return [
            "redis-server",
            "conf",
            "--sentinel",
            "--port",
            str(self.port),
            "--bind",
            "127.0.0.1",
        ]


class PgBouncer(Server):
    programs = ("pgbouncer",)
    driver = "psycopg"

    def __init__(self, database: dict[str, Any]) -> None:
        super().__init__()
        self._database = database

    def prepare(self) -> None:
        target = "host={HOST} port={PORT} user={USER}".format(**self._database)
        target += f" password={password}" if (password := self._database["PASSWORD"]) else ""
        (self.folder / "ini").write_text(
            f"[databases]\n* = {target}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"
            f"listen_port = {self.port}\nunix_socket_dir =\nauth_type = any\n"
            "pool_mode = transaction\ndefault_pool_size = 2\n"
        )

    def command(self) -> list[str]:
        return ["pgbouncer", "ini"]
