import subprocess
import sys

import pytest

from tests.chaos.checker import VIOLATIONS
from tests.chaos.run import DELIVERIES, Chaos
from tests.support.backends import DURABLE

SMALL = {"seed": 1, "events": 150, "conversations": 6, "faults": 4}
NONE = dict.fromkeys(VIOLATIONS, 0)


@pytest.fixture
def chaos(backend, store, children, tape):
    return lambda **options: Chaos(backend, store, children, tape, **SMALL | options)


@pytest.mark.backends(*DURABLE)
@pytest.mark.parametrize(
    "delivery", [DELIVERIES[0], *(pytest.param(d, marks=pytest.mark.slow) for d in DELIVERIES[1:])]
)
def test_a_short_run_has_reruns_and_no_violation(chaos, delivery):
    report = chaos(delivery=delivery).run()
    assert {key: report[key] for key in VIOLATIONS} == NONE
    assert (report["messages"] == 150 or report["set aside"]) and report["approvals"] == 15
    assert report["reruns"] > report["raise"] > 0
    assert report["timers"] == 15 and bool(report["merged"]) == (delivery != "inline")


@pytest.mark.slow
@pytest.mark.backends("postgres", "mariadb", "redis")
def test_with_no_kill_or_freeze_no_effect_repeats(chaos):
    report = chaos(calm=True).run()
    assert {key: report[key] for key in VIOLATIONS} == NONE
    assert (report["messages"], report["repeats after a death or lost lease"]) == (150, 0)


@pytest.mark.slow
@pytest.mark.backends("sqlite")
@pytest.mark.parametrize(
    ("gone", "found"),
    [("fencing", "wrong state"), ("recovery", "wrong transcript"), ("steps", "needless repeats")],
)
def test_the_checker_notices_what_is_taken_out(chaos, gone, found):
    run = chaos(sabotage=gone)
    run.blind.clear()  # One could kill the frozen worker's successor, or block it.
    assert run.run()[found] > 0


def test_the_command_runs():
    small = "--store sqlite --delivery inline --events 20 --conversations 2 --faults 0"
    said = subprocess.check_output([sys.executable, "-m", "tests.chaos", *small.split()], text=True)
    assert said.endswith("No violation.\n")


def test_the_tape_gives_only_whole_entries(tape):
    tape.add("first")
    entry = tape.path.read_bytes()
    with tape.path.open("ab", buffering=0) as file:
        file.write(entry[:4])
        assert tape.read_on() == [["first"]]
        file.write(entry[4:] + entry[:4])  # The second writer is killed.
    tape.add("last")
    assert tape.read_on() == [["first"], ["last"]]
    assert tape.read() == [["first"], ["first"], ["last"]]
