import pytest

from tests.chaos.checker import VIOLATIONS
from tests.chaos.run import Chaos
from tests.support.backends import DURABLE

SMALL = {"seed": 1, "events": 150, "conversations": 6, "faults": 4}


@pytest.mark.backends(*DURABLE)
def test_a_short_run_has_reruns_and_no_violation(store, children, tape):
    report = Chaos(store, children, tape, **SMALL).run()
    assert {key: report[key] for key in VIOLATIONS} == dict.fromkeys(VIOLATIONS, 0)
    assert report["accepted"] >= 150 + report["approvals"] > 150
    assert report["reruns"] >= 1


@pytest.mark.backends("sqlite")
@pytest.mark.parametrize(
    ("gone", "found"), [("fencing", "lost-lease writes"), ("recovery", "lost")]
)
def test_the_checker_notices_what_is_taken_out(store, children, tape, gone, found):
    chaos = Chaos(store, children, tape, sabotage=gone, **SMALL)
    chaos.blind.clear()  # One could kill the frozen worker's successor, or block it.
    assert chaos.run()[found] > 0
