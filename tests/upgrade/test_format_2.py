"""What 0.2.0 stored opens whole on today's code, and its workers can run beside today's."""

import json
from itertools import cycle

import pytest

from chat_state.runtime import registry
from chat_state.stores import MemoryStore
from chat_state.testing.time_travel import _skip_to_next_turn
from tests.support import backends
from tests.upgrade import format_2

pytestmark = pytest.mark.backends(*backends.SHARED)

# The upgrade comes after these, with a burst, a retry, a failed turn, timers and open approvals.
BEFORE = [
    *[("send", "clicks", "a"), ("send", "times out", "b"), ("send", "fails", "c", 2)],
    *[("wait", 2000), ("resume",)] * 8,
    *[("send", "retries", "d"), ("send", "retries", "e", 1)],
    *[("wait", 1100), ("resume",)] * 2,
    *[("send", "burst", "f"), ("send", "burst", "g")],
]
AFTER = [
    *[("send", "burst", "h", 2), ("send", "clicks", "a"), ("press", "clicks", "a"), ("retry",)],
    *[("wait", 4000), ("resume",)] * 6,
    *[("retry",), ("press", "retries", "d+e"), ("send", "clicks", "i", 1)],
    *[("wait", 100_000), ("resume",)] * 16,
]
CONVERSATIONS = ["clicks", "times out", "fails", "retries", "burst"]


@pytest.fixture(autouse=True)
def eager():
    with pytest.importorskip("celery").Celery(task_always_eager=True) as app:
        app.conf.task_always_eager = True
        yield


def today(store):
    registry.channels.clear()
    worker = format_2.Worker(store)
    worker.wait = lambda seconds: _skip_to_next_turn(worker.bot.setup, seconds)
    return lambda method, *arguments: getattr(worker, method)(*arguments)


def released(process):
    def call(*command):
        print(json.dumps(command), file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    return call


def play(commands, workers):
    for command, worker in zip(commands, cycle(workers)):
        worker(*command)
    return {conversation: workers[0]("ending", conversation) for conversation in CONVERSATIONS}


@pytest.mark.quick_for([True], ["redis"])
@pytest.mark.parametrize("beside", [False, True])
def test_it_all_ends_as_if_todays_code_had_run_it(start_release, upgrade, beside, caplog):
    expected = play(BEFORE + AFTER, [today(MemoryStore())])
    old = released(start_release(format_2.COMMIT, format_2))
    stored = play(BEFORE, [old])
    new = today(upgrade())
    assert play([], [new]) == stored
    assert [stored[name][-1] for name in ("clicks", "fails", "retries", "burst")] == [
        [2, 1],
        [3, 1],
        [4, 1],
        [2, 0],
    ]
    assert play(AFTER, [new, old, old] if beside else [new]) == expected
    assert [ending[-1][0] for ending in expected.values()] == [0] * len(CONVERSATIONS)
    assert "damaged" not in caplog.text
