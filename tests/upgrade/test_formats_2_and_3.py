"""The turns, timers and approvals that 0.2.0 and 0.3.0 stored end as today's would."""

import json

import pytest

from chat_state.runtime import registry
from chat_state.stores import MemoryStore
from chat_state.testing.time_travel import _skip_to_next_turn
from tests.support import backends
from tests.upgrade import format_2, format_3

pytestmark = [pytest.mark.backends(*backends.SHARED), pytest.mark.usefixtures("eager")]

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


def play(commands, worker):
    for command in commands:
        worker(*command)
    return {conversation: worker("ending", conversation) for conversation in CONVERSATIONS}


@pytest.mark.quick_for([format_2.COMMIT, "redis"], [format_2.COMMIT, "postgres"], [format_3.COMMIT])
@pytest.mark.parametrize("commit", [format_2.COMMIT, format_3.COMMIT])
def test_it_all_ends_as_if_todays_code_had_run_it(
    start_release, upgrade, commit, caplog, use_keys, new_key
):
    expected = play(BEFORE + AFTER, today(MemoryStore()))
    use_keys(*[new_key()] * (commit == format_3.COMMIT))
    stored = play(BEFORE, released(start_release(commit, format_2)))
    new = today(upgrade())
    assert play([], new) == stored
    assert [stored[name][-1] for name in ("clicks", "fails", "retries", "burst")] == [
        [2, 1],
        [3, 1],
        [4, 1],
        [2, 0],
    ]
    assert play(AFTER, new) == expected
    assert [ending[-1][0] for ending in expected.values()] == [0] * len(CONVERSATIONS)
    assert "damaged" not in caplog.text
