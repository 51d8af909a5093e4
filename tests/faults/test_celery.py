"""Celery delivery, with real workers and a real broker."""

import os
import signal

import pytest
from django.db import connections, transaction

from chat_state import TranscriptsConfig
from chat_state.runtime.delivery.celery import RUN_TURN
from chat_state.runtime.engine.recovery import resume_by_delivery
from chat_state.testing.helpers import outlast, wait_until
from tests.support import sites
from tests.support.backends import DURABLE
from tests.support.events import mention, texts

APP = "tests.project.celery"


def send(task, *arguments):
    from celery import current_app

    current_app.send_task(task, arguments, ignore_result=True)


def repeat_wake(channel):
    front = channel.store.storage.turns.load(channel.scope.conversation("c")).front
    send(RUN_TURN, channel.name, "c", front.id)


@pytest.fixture
def deploy(backend, store, tape, broker, children, make_channel):
    """Starts a worker for channels with these options, and returns our side of them."""

    def start(bots, *worker_options, **settings):
        both = {name: ("celery", options) for name, options in bots.items()}
        env = sites.project(backend, store, tape, both, CELERY_BROKER_URL=broker.url, **settings)
        sites.celery(children, APP, env, *sites.WORKER, *worker_options)
        made = [make_channel(name, delivery="celery", **options) for name, options in bots.items()]
        for channel in made:
            channel.on_message(lambda thread, message: pytest.fail("It ran in the web process"))
        return made

    return start


@pytest.mark.backends(*DURABLE)
@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_all_modes_hold_whatever_the_broker_repeats(deploy, tape, pool):
    modes = {mode: {"concurrency": mode} for mode in ("serial", "parallel", "drop")}
    serial, parallel, drop = deploy(modes, "--pool", pool, "-c", "3")
    held = {"until": "go"}
    assert [drop.dispatch(mention(t, data=held)) for t in ("d1", "d2")] == ["queued", "dropped"]
    assert [parallel.dispatch(mention(t, data=held)) for t in ("p1", "p2")] == ["queued"] * 2
    assert {text for text, *_ in tape.wait_for("start", 3)} == {"d1", "p1", "p2"}
    sent = [f"s{number}" for number in range(12)]
    for text in sent:
        assert [serial.dispatch(mention(text)) for _ in range(2)] == ["queued", "duplicate"]
        repeat_wake(serial)
    tape.add("go")
    tape.wait_for("end", 15)
    assert serial.thread("c").state() == sent
    own = [(kind, text) for kind, text, *_ in filter(lambda e: e[1:], tape.read()) if text in sent]
    assert own == [(kind, text) for text in sent for kind in ("start", "end")]


@pytest.mark.backends("postgres")
def test_a_busy_conversation_does_not_starve_another(deploy, tape):
    [bot] = deploy({"bot": {"concurrency": "serial"}}, "--pool", "solo")
    for number in range(10):
        bot.dispatch(mention(f"busy{number}", data={"until": "go"}))
    bot.dispatch(mention("quiet", conversation="other"))
    tape.add("go")
    order = [text for [text] in tape.wait_for("end", 11)]
    assert order.index("quiet") == 1


@pytest.mark.backends("sqlite")
def test_no_worker_waits_for_a_held_conversation(deploy, tape):
    [bot] = deploy({"bot": {"concurrency": "serial"}}, "--pool", "threads", "-c", "2")
    bot.dispatch(mention("holder", data={"until": "go"}))
    for number in range(5):
        bot.dispatch(mention(str(number)))
        repeat_wake(bot)
    with transaction.atomic():
        assert bot.dispatch(mention("free", conversation="other")) == "queued"
    assert tape.wait_for("end") == [["free"]]


@pytest.mark.backends("postgres", "redis")
def test_a_broker_outage_and_a_killed_child_lose_nothing(deploy, broker, tape, caplog):
    [bot] = deploy({"bot": {"concurrency": "serial", "lock_ttl": 1}}, "-c", "1")
    bot.dispatch(mention("a", data={"until": "go"}))
    [[_, _, pid, _]] = tape.wait_for("start")
    broker.stop()
    os.kill(pid, signal.SIGKILL)
    events = [mention("b"), mention("c", conversation="other")]
    assert [bot.dispatch(event) for event in events] == ["queued"] * 2
    assert "No worker was woken" in caplog.text
    broker.start()
    tape.add("go")

    def resumed():
        send("chat_state.tasks.resume_turns")
        outlast(bot.store, 0.3)
        return len(tape.read("end")) == 3

    wait_until(resumed, 90)
    assert (bot.thread("c").state(), bot.thread("other").state()) == (["a", "b"], ["c"])
    assert bot.dispatch(mention("d")) == "queued"
    assert tape.wait_for("end", 4)[-1] == ["d"]


@pytest.mark.backends("sqlite")
def test_a_frozen_broker_does_not_hold_the_webhook(make_channel, broker):
    channel = make_channel(delivery="celery")
    channel.on_message(lambda thread, message: thread.set_state(message.text))
    broker.send_signal(signal.SIGSTOP)
    try:
        assert [channel.dispatch(mention(text)) for text in "ab"] == ["queued"] * 2
    finally:
        broker.send_signal(signal.SIGCONT)
    assert channel.resume() == 2


@pytest.mark.backends("sqlite")
def test_an_eager_app_runs_the_turn_here(make_channel, broker):
    from celery import current_app

    current_app.conf.task_always_eager = True
    channel = make_channel(delivery="celery")
    channel.on_message(lambda thread, message: thread.set_state(message.text))
    assert (channel.dispatch(mention()), channel.thread("c").state()) == ("queued", "hi")


@pytest.mark.backends("postgres", "redis")
def test_beat_sweeps_and_resumes_with_no_schedule_of_the_users(
    backend, store, make_channel, broker, children, tape, tmp_path
):
    for text, life in (("expired", 0.05), ("live", 600)):
        channel = make_channel(transcripts=TranscriptsConfig(life), action_retention=life)
        thread = channel.thread("c", user_id="u")
        thread.transcript.append(text)
        thread.callback(text, None, allowed="anyone")
    channel.on_message(lambda thread, message: None)
    with transaction.atomic():
        channel.dispatch(mention("stranded"))
        transaction.set_rollback(True)
    outlast(store)
    env = sites.project(backend, store, tape, {"bot": ("celery", {})}, CELERY_BROKER_URL=broker.url)
    sites.celery(children, APP, env, *sites.WORKER, "--pool", "solo")
    sites.celery(children, APP, env, "beat", "-s", str(tmp_path / "schedule"))

    assert tape.wait_for("end") == [["stranded"]]
    wait_until(lambda: children.logs().count(" succeeded ") >= 5)
    for task in ("sweep_actions", "sweep_transcripts", "cleanup_expired", "resume_turns"):
        assert f"Task chat_state.tasks.{task}[" in children.logs()
    left = store.cleanup_expired(dry_run=True)
    assert (left["actions"], left["transcripts"]) == (0, 0)
    assert texts(channel.transcripts.list("u")) == ["live"]
    assert [action["name"] for action in channel.export_user("u")["actions"]] == ["live"]


@pytest.mark.backends("sqlite")
@pytest.mark.parametrize("opted_out", [False, True])
def test_the_users_entry_wins_and_they_can_opt_out(backend, store, tape, children, opted_out):
    pytest.importorskip("celery")
    theirs = {"chat_state.tasks.sweep_actions": {"task": "theirs", "schedule": 5}}
    options = {"CELERY_BEAT_SCHEDULE": theirs, "CHAT_STATE_BEAT": not opted_out}
    script = (
        f"from {APP} import app; app.loader.import_default_modules(); "
        "print(sorted(entry['schedule'] for entry in app.conf.beat_schedule.values()))"
    )
    children.start("-c", script, env=sites.project(backend, store, tape, {}, **options)).wait()
    assert children.logs().strip() == str([5] if opted_out else [5, 15, 3600, 3600])


@pytest.mark.backends("sqlite")
def test_a_529_is_retried_by_a_delayed_message_and_soft_limits_do_not_cut_a_turn(deploy, tape):
    [bot] = deploy({"bot": {"concurrency": "serial"}}, "-c", "1", CELERY_TASK_SOFT_TIME_LIMIT=0.2)
    bot.dispatch(mention("a", data={"fail": 1, "work": 1.5}))
    bot.dispatch(mention("b"))
    assert tape.wait_for("end", 2) == [["a"], ["b"]]
    assert [attempt for _, attempt, *_ in tape.read("start")] == [1, 2, 1]


@pytest.mark.backends("postgres")
def test_the_documented_settings_reuse_one_connection(deploy, tape):
    database = connections["postgres"].settings_dict | {"CONN_MAX_AGE": 600}
    settings = {"CELERY_DB_REUSE_MAX": 1000, "DATABASES": {"default": database}}
    [bot] = deploy({"bot": {}}, "-c", "1", **settings)
    for number in range(10):
        bot.dispatch(mention(str(number), data={"orm": True}))
    assert len({pid for [pid] in tape.wait_for("backend", 10)}) == 1


@pytest.mark.backends("sqlite")
@pytest.mark.parametrize("mode", ["serial", "parallel"])
def test_the_broker_holds_few_messages_however_long_nobody_takes_them(
    deploy, make_channel, broker, tape, mode
):
    from redis import Redis

    bot, queue = make_channel(delivery="celery", concurrency=mode), Redis.from_url(broker.url)
    bot.on_message(lambda thread, message: None)
    for number in range(60):
        bot.dispatch(mention(str(number), conversation=f"c{number % 3}"))
        resume_by_delivery(bot.setup)
    assert queue.llen("celery") <= 3 * 3 + 1
    queue.flushall()
    resume_by_delivery(bot.setup)
    deploy({"bot": {"concurrency": mode}}, "--pool", "threads", "-c", "2")
    assert len(tape.wait_for("end", 60)) == 60


@pytest.mark.backends("sqlite")
def test_a_schedule_that_is_assigned_late_keeps_ours(
    backend, store, tape, broker, children, tmp_path
):
    (tmp_path / "late.py").write_text(
        f"from {APP} import app\n"
        "app.on_after_finalize.connect(lambda **_: app.conf.update(beat_schedule={}), weak=False)"
    )
    env = sites.project(backend, store, tape, {}, CELERY_BROKER_URL=broker.url)
    beat = ("beat", "-l", "info", "-s", str(tmp_path / "schedule"))
    sites.celery(children, "late", env | {"PYTHONPATH": str(tmp_path)}, *beat)
    assert wait_until(lambda: children.logs().count("Sending due task chat_state.tasks.") >= 4)


@pytest.mark.backends("sqlite")
def test_a_hung_broker_does_not_keep_a_process_from_exiting(backend, store, tape, broker, children):
    env = sites.project(backend, store, tape, {"bot": ("celery", {})}, CELERY_BROKER_URL=broker.url)
    script = f"import {APP}; {sites.DISPATCH}"
    broker.send_signal(signal.SIGSTOP)
    assert children.start("-c", script, env=env).wait(60) == 0
