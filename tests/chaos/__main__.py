import argparse
import logging
import sys
import tempfile
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from uuid import uuid4

from tests.chaos.checker import VIOLATIONS
from tests.chaos.run import DELIVERIES, LOST_REPLIES, Chaos
from tests.chaos.worker import SABOTAGE
from tests.support import backends
from tests.support.processes import Children, Tape

parser = argparse.ArgumentParser(prog="python -m tests.chaos")
parser.add_argument("--store", action="append", choices=backends.DURABLE)
parser.add_argument("--delivery", action="append", choices=DELIVERIES)
parser.add_argument("--calm", action="store_true", help="kill and freeze no process")
parser.add_argument("--crowd", action="store_true", help="async streams, caps and outages")
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--events", type=int, default=10_000)
parser.add_argument("--conversations", type=int, default=200)
parser.add_argument("--faults", type=int, default=60)
parser.add_argument(
    "--lost-replies", type=float, default=LOST_REPLIES, help="a share of the store's"
)
parser.add_argument("--sabotage", choices=SABOTAGE, help="take it out, to see the checker fail")
options = vars(parser.parse_args())
names = options.pop("store") or backends.DURABLE
deliveries = options.pop("delivery") or DELIVERIES
violations = 0
logging.disable()

with ExitStack() as stack:
    backends.set_up(stack, names)
    for name, delivery in product(names, deliveries):
        if name in backends.skipped:
            print(f"{name}: skipped, {backends.skipped[name]}")
            continue
        store = backends.make_store(name, uuid4().hex)
        with tempfile.TemporaryDirectory() as folder, Children(Path(folder)) as children:
            tape = Tape(Path(folder, "tape"))
            report = Chaos(name, store, children, tape, delivery=delivery, **options).run()
        print(
            f"{name}, {delivery}: " + ", ".join(f"{key} {value}" for key, value in report.items()),
            flush=True,
        )
        violations += sum(report[key] for key in VIOLATIONS)

print("FAILED" if violations else "No violation.")
sys.exit(bool(violations))
