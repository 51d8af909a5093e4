"""Each delivery that has workers, with real ones."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from urllib.parse import urlencode

import pytest

from chat_state import Channel, StoreConfig, TranscriptsConfig
from chat_state.runtime import registry
from chat_state.testing.helpers import outlast, wait_until
from tests.support import backends, sites
from tests.support.events import texts

pytestmark = [
    pytest.mark.backends(*backends.DURABLE),
    pytest.mark.quick_for(("sqlite", "background"), ("redis", "celery"), ("postgres", "tasks")),
]
AGENT = {"concurrency": "interrupt", "debounce": 0.3}


class Deployment:
    """A site and its worker, or with background delivery the site alone."""

    def __init__(self, delivery, backend, store, children, tape, settings):
        self.delivery, self.children, self.store = delivery, children, store
        self.channel = Channel("agent", store=StoreConfig(adapter=store, concurrency="serial"))
        self.environment = lambda options: sites.project(
            backend, store, tape, {"agent": (delivery, AGENT | options)}, **settings
        )

    def start(self, web_processes=1, **options):
        env, children = self.environment(options), self.children
        if self.delivery == "tasks":
            assert not children.start(
                "-m", "django", "migrate", "django_tasks_database", env=env
            ).wait()
            for _ in range(2):
                children.start(
                    "-m",
                    "django",
                    "db_worker",
                    "--interval",
                    "0.05",
                    "--no-reload",
                    "--no-startup-delay",
                    env=env,
                )
        elif self.delivery == "celery":
            sites.celery(children, "tests.project.celery", env, *sites.WORKER, "-P", "threads")
            sites.celery(children, "tests.project.celery", env, "beat")
        app = (
            "tests.project.web:with_celery()"
            if self.delivery == "celery"
            else "tests.project.web:wsgi"
        )
        self.site = sites.gunicorn(children, app, env, "--preload", f"--workers={web_processes}")

    def send(self, text, conversation="c", **data):
        query = {"channel": "agent", "text": text, "conversation": conversation}
        status, outcome = sites.fetch(
            f"{self.site}sync?{urlencode(query | {'data': json.dumps(data)})}"
        )
        assert status == 200
        return outcome

    def click(self, token, conversation):
        return sites.fetch(
            f"{self.site}click?{urlencode({'token': token, 'conversation': conversation})}"
        )[1]

    def is_idle(self):
        return not list(self.store.storage.turns.busy(self.channel.scope))

    def is_running(self):
        busy = self.store.storage.turns.busy(self.channel.scope)
        return any(t.owner for each in busy for t in self.store.storage.turns.unfinished(each))


@pytest.fixture(params=["background", "celery", "tasks"])
def deployment(request, backend, store, children, tape):
    settings = {}
    if request.param == "celery":
        broker = request.getfixturevalue("broker")
        settings = {
            "CELERY_BROKER_URL": broker.url,
            "CELERY_BEAT_SCHEDULE": {
                "resume": {"task": "chat_state.tasks.resume_turns", "schedule": 2}
            },
            "CELERY_BEAT_SCHEDULER": "celery.beat:Scheduler",
        }
    elif request.param == "tasks":
        if not (find_spec("django.tasks") and find_spec("django_tasks_db")):
            pytest.skip("Django's task framework needs Python 3.12")
        settings = {
            "INSTALLED_APPS": ["chat_state", "tests.project", "django_tasks_db"],
            "TASKS": {"default": {"BACKEND": "django_tasks_db.DatabaseBackend"}},
        }
    return Deployment(request.param, backend, store, children, tape, settings)


def test_answers_bursts_stops_and_timeouts(deployment, tape, store):
    """One test, since starting the processes takes longer than any of its parts."""
    deployment.start(web_processes=4)
    for part in (webhook, repeated_burst, steady_stream, stop, interruption, races, notices):
        tape.path.write_text("")
        part(deployment, tape, store)
        wait_until(deployment.is_idle)  # Or the next part would interrupt this one's last turn.


def webhook(deployment, tape, store):
    assert deployment.send("slow", until="go") == "queued"
    tape.wait_for("start")
    assert not tape.read("end")
    tape.add("go")
    assert tape.wait_for("end") == [["slow"]]


def answered(tape):
    return [text for turn in tape.read("end") for text in turn]


def repeated_burst(deployment, tape, store):
    texts = [f"burst {n}" for n in range(10)]
    with ThreadPoolExecutor(4) as pool:
        outcomes = pool.map(lambda _: [deployment.send(t, until="go") for t in texts * 2], range(4))
        assert sum(each.count("queued") for each in outcomes) == 10
    tape.add("go")
    wait_until(lambda: texts[-1] in answered(tape))
    assert answered(tape) == texts


def steady_stream(deployment, tape, store):
    sent = []
    while not tape.read("start"):
        sent.append(f"stream {len(sent)}")
        deployment.send(sent[-1])
        assert len(sent) < 600
        outlast(store, 0.05)
    wait_until(lambda: sent[-1] in answered(tape))
    assert list(dict.fromkeys(answered(tape))) == sent


def stop(deployment, tape, store):
    deployment.send("endless", until="never")
    tape.wait_for("start")
    assert deployment.channel.cancel("c") == 1
    assert (tape.wait_for("cancelled"), answered(tape)) == ([["endless"]], [])


def interruption(deployment, tape, store):
    deployment.send("first", until="never")
    tape.wait_for("start")
    deployment.send("second")
    assert (tape.wait_for("end"), tape.wait_for("cancelled")) == (
        [["first", "second"]],
        [["first"]],
    )


def races(deployment, tape, store):
    for number in range(12):
        deployment.send(f"ask {number}", conversation=f"ask {number}", ask=1)
    outcomes = {}

    def click_at_the_limit(number):
        conversation, token, limit = tape.wait_for("asked", number + 1)[number]
        time.sleep(max(0, limit - time.monotonic() + 0.02 * (number - 8)))  # On both sides of it.
        outcomes[conversation] = deployment.click(token, conversation)

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(click_at_the_limit, range(12)))
    expected = {"queued": "yes", "already_decided": None}
    tape.wait_for("decided", 12)
    wait_until(deployment.is_idle)
    assert sorted(tape.read("decided")) == sorted([c, expected[o]] for c, o in outcomes.items())


def notices(deployment, tape, store):
    def send(text, ending):
        return sites.fetch(f"{deployment.site}notice?{urlencode({'text': text, 'ending': ending})}")

    assert [send(*each)[0] for each in (("a", "rollback"), *[("b", "commit")] * 2)] == [200] * 3
    assert tape.wait_for("told") == [["b"]]
    with pytest.raises(ConnectionError):
        send("c", "kill")
    sites.fetch(deployment.site)  # The process that replaces it resumes from its first request.
    tape.wait_for("told", 2)
    send("d", "commit")
    wait_until(lambda: ["d"] in tape.read("told"))
    assert tape.read("told") == [["b"], ["c"], ["d"]]


def test_a_retry_a_burst_and_a_timer_outlive_a_kill(deployment, tape, children):
    deployment.start(debounce=1)
    deployment.send("retried", "a", fail=2), deployment.send("reminds", "b", remind=2)
    tape.wait_for("start", 2)
    wait_until(lambda: not deployment.is_running())
    deployment.send("one"), deployment.send("two")
    children.kill_all()
    assert (answered(tape), tape.read("late")) == (["reminds"], [])
    deployment.start(debounce=1)
    tape.wait_for("late")
    wait_until(deployment.is_idle)
    assert sorted(tape.read("end")) == [["one", "two"], ["reminds"], ["retried"]]
    [[late]] = tape.read("late")
    assert late >= 0


def test_a_takeover_stops_a_workers_answer_and_outlives_a_kill(deployment, tape, children, store):
    kept = StoreConfig(adapter=store, concurrency="serial", transcripts=TranscriptsConfig())
    registry.channels.pop("agent")
    staffs = Channel(
        "agent",
        store=kept,
    )
    deployment.start(debounce=None, transcripts=True, lock_ttl=2)
    deployment.send("one", until="never"), tape.wait_for("start")
    assert staffs.take_over("c", "dana")
    tape.wait_for("cancelled"), deployment.send("two"), children.kill_all()
    deployment.start(debounce=None, transcripts=True, lock_ttl=2)
    deployment.send("three"), wait_until(deployment.is_idle)
    staffs.hand_back("c"), deployment.send("four")
    assert tape.wait_for("end") == [["four"]]
    said = texts(staffs.thread("c").transcript.last(9, everyone=True))
    assert (said, len(tape.read("start"))) == (["one", "two", "three", "four"], 2)
