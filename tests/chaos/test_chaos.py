import asyncio
import os
import subprocess
import sys
from collections import Counter

import pytest

from chat_state import Retry
from chat_state.signals import turn_started
from tests.chaos.bot import CAP
from tests.chaos.checker import VIOLATIONS, check, check_agents
from tests.chaos.run import DELIVERIES, Chaos
from tests.chaos.worker import SABOTAGE
from tests.support.backends import DURABLE
from tests.support.processes import freeze

SMALL = {"seed": 1, "events": 150, "conversations": 6, "faults": 4}
NONE = dict.fromkeys(VIOLATIONS, 0)


@pytest.fixture
def chaos(backend, store, children, tape):
    return lambda **options: Chaos(backend, store, children, tape, **SMALL | options)


@pytest.fixture
def one_message(chaos):
    def run(fault, **options):
        planned = chaos(events=1, conversations=1, faults=0, **options)
        planned.platform.ready[0].data["fault"] = fault
        return planned.run()

    return run


def violations(report):
    return {key: report[key] for key in VIOLATIONS}


QUICK = [("postgres", "background"), ("sqlite", "inline"), ("redis", "celery")]


@pytest.mark.backends(*DURABLE)
@pytest.mark.parametrize("delivery", DELIVERIES)
@pytest.mark.quick_for(*QUICK)
def test_a_short_run_has_reruns_and_no_violation(chaos, delivery):
    run = chaos(delivery=delivery)
    report = run.run()
    assert violations(report) == NONE
    assert report["reruns"] > 0 and bool(report["merged"]) == (delivery != "inline")
    compared = [m for m in run.platform.harmless if m.conversation not in run.set_aside]
    asked = [sum(m.data[kind] for m in compared) for kind in ("approval", "timer")]
    assert [report["messages"], report["approvals"], report["timers"]] == [len(compared), *asked]
    assert (
        report["set aside"] < 6 and report["reruns"] >= report["raise"] >= 4 - report["set aside"]
    )


@pytest.mark.backends("postgres", "redis")
@pytest.mark.parametrize("calm", [False, True])
@pytest.mark.quick_for(["postgres", False])
def test_a_crowd_streams_through_outages_and_keeps_its_caps(chaos, tape, calm):
    report = chaos(delivery="background", crowd=True, calm=calm, conversations=24).run()
    assert violations(report) == NONE and report["outage"] == 1
    assert report["agents compared"] and report["requests"] > 20
    running = Counter()
    for tenant, change in tape.read("place") if calm else ():  # The frozen run on with no lease.
        running[tenant] += change
        assert running[tenant] <= CAP


@pytest.mark.backends("redis")
def test_the_checker_notices_a_cap_that_is_not_kept(chaos, tape, monkeypatch):
    async def think_until_a_cap_is_passed(tenant):
        tape.add("thinking", tenant)
        while max(Counter(each for (each,) in tape.read("thinking")).values()) <= CAP:  # noqa: ASYNC110
            await asyncio.sleep(0.01)  # The others are in other processes.

    monkeypatch.setattr("tests.chaos.bot.think", think_until_a_cap_is_passed)
    crowd = {"events": 60, "conversations": 40, "faults": 0, "crowd": True, "calm": True}
    run = chaos(delivery="background", sabotage="cap", lost_replies=0, **crowd)
    run.blind.clear()  # An attempt that an outage or a restart ends is not counted.
    report = run.run()
    assert report["over the cap"] > 0 and report["most leases of a tenant"] > CAP


@pytest.mark.backends("redis")
def test_the_checker_notices_a_request_that_is_not_counted_and_a_lost_edit(chaos, tape):
    run = chaos(delivery="background", crowd=True, calm=True, events=8, conversations=8, faults=0)
    run.blind.clear()
    assert violations(run.run()) == NONE
    tape.add("billed", *tape.read("billed")[0])
    steps = [step for step in run.platform.steps if step.what != "edit"]
    report = check_agents(tape.read(), steps, run.agents)
    assert (report["wrong usage"], report["wrong agent"]) == (1, 1)


@pytest.mark.backends("sqlite")
def test_a_turn_that_is_set_aside_excuses_no_other_conversation(chaos, tape):
    run = chaos(events=20, conversations=2, faults=0)
    tape.add("failed", "c0", "The turn's worker died 3 times while running it.")
    assert violations(run.run()) == NONE
    asking = next(m for m in run.platform.harmless if m.conversation == "c1")
    asking.data["timer"] = asking.data["approval"] = True
    report = check(tape.read(), run.platform.harmless, run.bot, run.killed)
    assert (report["set aside"], report["missing"] > 0, report["wrong state"]) == (1, True, 1)


@pytest.mark.backends("sqlite")
def test_a_run_waits_for_the_worker_that_it_has_thawed(one_message, tape):
    report = one_message(["freeze", "before the record"], delivery="background")
    assert violations(report) == NONE and report["freeze"] == 1
    outcomes = tape.read("recorded") + tape.read("lease lost")
    assert tape.read("effect")[0] in outcomes


@pytest.mark.backends("sqlite")
def test_what_a_late_first_attempt_replays_is_no_write(one_message, tape, monkeypatch):
    def on_start(attempt, **_):
        if attempt == 1:
            tape.add("freeze", os.getpid())
            freeze()

    # It thaws while the second attempt's steps wait for the third.
    monkeypatch.setattr("tests.chaos.bot.Retry", lambda **_: Retry(delay=3))
    monkeypatch.setattr("tests.chaos.worker.sabotage", lambda _: turn_started.connect(on_start))
    assert violations(one_message(["raise", "at the end"], delivery="background")) == NONE


@pytest.mark.backends("postgres", "mariadb", "redis")
@pytest.mark.volume
def test_with_no_kill_or_freeze_no_effect_repeats(chaos):
    report = chaos(calm=True).run()
    assert violations(report) == NONE
    assert (report["messages"], report["repeats after a death or lost lease"]) == (150, 0)


@pytest.mark.backends("sqlite")
@pytest.mark.parametrize(
    ("gone", "fault", "found"),
    [
        ("fencing", ["freeze", "at the start"], "wrong state"),
        ("recovery", ["kill", "at the start"], "wrong transcript"),
        ("steps", ["raise", "at the end"], "needless repeats"),
    ],
)
def test_the_checker_notices_what_is_taken_out(one_message, gone, fault, found):
    assert one_message(fault, sabotage=gone)[found] == 1


@pytest.mark.backends("sqlite")
@pytest.mark.parametrize("gone", SABOTAGE)
def test_a_sabotage_does_no_harm_without_a_fault(one_message, gone):
    assert violations(one_message(None, sabotage=gone)) == NONE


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
