import io
import json
import subprocess
import sys

import pytest
from django.core.management import CommandError, call_command
from django.db import connections
from django.test import override_settings

from chat_state.testing.helpers import outlast
from tests.support.backends import SHARED, child_environment
from tests.support.events import mention
from tests.support.processes import ROOT, die
from tests.support.servers import free_port


def run(*arguments):
    out, code = io.StringIO(), 0
    with override_settings(CHAT_STATE={"default": {"BACKEND": "chat_state.stores.MemoryStore"}}):
        try:
            call_command(*arguments, stdout=out)
        except CommandError as error:
            code = error.returncode
    return code, out.getvalue()


def figures():
    code, output = run("chat_state_status", "--json")
    status = json.loads(output)
    [channel] = status["channels"]
    late = {job["job"] for job in status["jobs"] if job["late"] and job["store"] == "channel bot"}
    return (
        code,
        [channel[name] for name in ("waiting", "running", "failed", "stalled_leases")],
        late,
    )


def test_a_busy_channel_is_not_stalled_and_jobs_are_noticed(make_channel, gate):
    channel = make_channel(concurrency="serial")
    channel.on_message(lambda thread, message: gate.wait() if message.text == "slow" else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        channel.dispatch(mention("bad"))
    with gate.holding(channel, mention("slow")):
        channel.dispatch(mention("next"))
        jobs = {"resume_turns", "cleanup_expired", "sweep_actions", "sweep_transcripts"}
        assert figures() == (0, [1, 1, 1, 0], jobs)
        assert "Nothing is resuming turns" in run("chat_state_status")[1]
        assert run("resume_turns") == (0, "bot: ran 0 turns\n")
        run("cleanup_expired")
        assert figures() == (0, [1, 1, 1, 0], set())


def test_resuming_one_channel_says_nothing_of_its_neighbour(make_channel):
    resumed, neglected = make_channel("resumed"), make_channel("neglected")

    def report():
        status = json.loads(run("chat_state_status", "--json")[1])
        [late] = [job["late"] for job in status["jobs"] if job["job"] == "resume_turns"]
        return [each["resumed"] for each in status["channels"]], late, " ".join(status["warnings"])

    resumed.resume()
    by_channel, late, warnings = report()
    assert (by_channel, late) == ([True, False], True)
    assert "Nothing is resuming turns of neglected, so" in warnings
    neglected.resume()
    by_channel, late, warnings = report()
    assert (by_channel, late, "resuming" in warnings) == ([True, True], False, False)


@pytest.mark.backends(*SHARED)
def test_a_dead_worker_fails_the_check_until_its_turn_is_resumed(make_channel, children, store):
    def crash():
        channel = make_channel(lock_ttl=0.05)
        channel.on_message(lambda thread, message: die())
        channel.dispatch(mention())

    assert children.fork(crash).was_killed()
    outlast(store)
    make_channel().on_message(lambda thread, message: None)
    assert figures()[:2] == (1, [0, 0, 0, 1])
    assert run("resume_turns", "--channel", "typo")[0] == 1
    assert run("resume_turns") == (0, "bot: ran 1 turn\n")
    assert figures()[:2] == (0, [0, 0, 0, 0])


@pytest.mark.backends("postgres")
@pytest.mark.parametrize(("command", "code"), [("check", 0), ("chat_state_status", 2)])
def test_a_command_starts_while_the_database_is_down(backend, command, code):
    down = connections[backend].settings_dict | {"HOST": "127.0.0.1", "PORT": free_port()}
    own = {"DATABASES": {"default": down}, "INSTALLED_APPS": ["chat_state"], "ROOT_URLCONF": None}
    env = child_environment(backend, "down", **own)
    line = [sys.executable, "-m", "django", command]
    ran = subprocess.run(line, env=env, cwd=ROOT, capture_output=True, text=True, check=False)
    assert (ran.returncode, "Traceback" in ran.stderr) == (code, False), ran.stderr


@pytest.mark.backends("postgres")
def test_the_status_has_a_channel_that_only_the_urls_import(backend, store, tmp_path):
    urls = "from chat_state import Channel\nbot, urlpatterns = Channel('in_urls'), []"
    (tmp_path / "own_urls.py").write_text(urls)
    own = {"INSTALLED_APPS": ["chat_state"], "ROOT_URLCONF": "own_urls"}
    env = child_environment(backend, store.key_prefix, **own)
    line = [sys.executable, "-m", "django", "chat_state_status", "--pythonpath", tmp_path]
    assert "in_urls:" in subprocess.check_output(line, env=env, cwd=ROOT, text=True)
