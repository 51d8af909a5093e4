"""SIGTERM, clients that give up, and a turn that kills its neighbours."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from chat_state.runtime.turns.admission import Admission
from chat_state.testing.helpers import outlast, wait_until
from tests.support import sites
from tests.support.events import mention
from tests.support.processes import die

pytestmark = pytest.mark.backends("postgres")
SERIAL = {"concurrency": "serial"}


def test_sigterm_lets_a_turn_end_takes_no_new_one_and_releases_the_rest(
    backend, store, make_channel, children, tape
):
    channel = make_channel(**SERIAL)
    channel.on_message(lambda thread, message: tape.add("rerun", message.text, thread.attempt))
    for text, conversation in (("ends", "a"), ("new", "a"), ("hangs", "b")):
        event = mention(text, conversation=conversation, data={"until": text})
        Admission(channel.setup, event).admit()
    env = sites.project(
        backend, store, tape, {"bot": ("inline", SERIAL)}, CHAT_STATE_SHUTDOWN_GRACE=2
    )
    process = children.start("-m", "django", "resume_turns", env=env)
    tape.wait_for("start", 2)
    process.terminate()
    outlast(store, 0.2)
    tape.add("ends")
    assert process.wait(30) in (0, -signal.SIGTERM)
    [released] = store.storage.turns.unfinished(channel.scope.conversation("b"))
    assert (released.status, released.deaths, tape.read("end")) == ("waiting", 0, [["ends"]])
    assert (channel.resume(), sorted(tape.read("rerun"))) == (2, [["hangs", 2], ["new", 1]])


@pytest.mark.parametrize("middleware", [[], ["tests.project.web.sync_middleware"]])
def test_under_uvicorn_a_client_that_gives_up_is_answered_once(
    backend, store, children, tape, middleware
):
    env = sites.project(backend, store, tape, {"async": ("inline", SERIAL)}, MIDDLEWARE=middleware)
    site = sites.uvicorn(children, "tests.project.web:asgi", env)

    def give_up(number):
        with pytest.raises(TimeoutError):
            sites.fetch(f"{site}async?conversation={number}&text={number}", timeout=3)

    with ThreadPoolExecutor(20) as pool:
        list(pool.map(give_up, range(20)))
    outlast(store, 0.5)
    tape.add("go")
    tape.wait_for("end", 20)
    assert sorted(int(text) for [text] in tape.read("reply")) == list(range(20))
    assert {attempt for _, attempt, *_ in tape.read("start")} == {1}


def test_a_turn_that_kills_its_process_fails_alone(make_channel, store, children, tape):
    def deploy():
        channel = make_channel(lock_ttl=1)
        channel.on_failure(lambda thread, failure: tape.add("told", failure.conversation))

        @channel.on_message
        def answer(thread, message):
            tape.add("start", thread.attempt)
            if thread.attempt < 3:
                wait_until(lambda: tape.read("start").count([thread.attempt]) == 8)
            if thread.conversation == "0":
                outlast(store, 0.3)
                die()
            outlast(store, 30 if thread.attempt < 3 else 0.3)

        return channel

    channel = deploy()
    for number in range(8):
        Admission(channel.setup, mention(conversation=str(number))).admit()
    while children.fork(lambda: deploy().resume()).was_killed():
        outlast(store, 1.1)
    assert [turn.conversation for turn in channel.failed()] == ["0"]
    assert (tape.read("told"), list(store.storage.turns.busy(channel.scope))) == ([["0"]], [])
