import argparse
import os
import platform
from contextlib import ExitStack
from importlib import import_module
from importlib.metadata import version

from tests.support import backends

SECTIONS = [
    "streams",
    "crowd",
    "backlog",
    "durable",
    "encryption",
    "peers",
    "scale",
    "load",
    "timers",
    "notices",
    "agents",
    "graphs",
    "usage",
    "web",
    "chats",
    "sweeps",
    "admin",
]

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all")
chosen = parser.parse_args().sections or SECTIONS
if unknown := set(chosen) - set(SECTIONS):
    parser.error(f"no such section: {min(unknown)}")

with ExitStack() as stack:
    backends.set_up(stack)
    if backends.skipped:
        parser.error(f"the benchmark needs every server: {backends.skipped}")
    print(
        f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}, "
        + ", ".join(f"{name} {version(name)}" for name in ("Django", "psycopg", "redis"))
    )
    for section in chosen:
        import_module("benchmarks.servers").reset()
        import_module(f"benchmarks.{section}").run()
