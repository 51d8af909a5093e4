"""Each contender's turn, at its best. A process reads event ids, and marks when each is done.

Procrastinate has no steps, and forgets an id once its job starts, so those are written by hand,
with no fence. Both rivals write the state and both history rows in one transaction.
"""

import json
import logging
import os
import socket
import sys
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

import psycopg

TABLES = """
CREATE TABLE state (conversation text PRIMARY KEY, value jsonb);
CREATE TABLE history (id bigserial PRIMARY KEY, conversation text, role text, text text);
CREATE INDEX ON history (conversation, id);
CREATE TABLE seen (id text PRIMARY KEY);
CREATE TABLE steps (event text, name text, result jsonb, PRIMARY KEY (event, name))"""
TEXT = "x" * 160
Accept = Callable[[str], object]

_out = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)


def mark(kind: str, event: str) -> None:
    _out.sendto(json.dumps([kind, event, monotonic()]).encode(), os.environ["MARKS"])


def counted(state: Any, event: str) -> dict[str, Any]:
    return {"count": (state["count"] if state else 0) + 1, "last": event}


def save(execute: Callable[..., Any], event: str, reply: str) -> None:
    row = execute("SELECT value FROM state WHERE conversation = 'c'", ()).fetchone()
    upsert = "ON CONFLICT (conversation) DO UPDATE SET value = excluded.value"
    state = json.dumps(counted(row and row[0], event))
    execute(f"INSERT INTO state VALUES ('c', %s) {upsert}", (state,))
    rows = "('c', 'user', %s), ('c', 'assistant', %s)"
    execute(f"INSERT INTO history (conversation, role, text) VALUES {rows}", (TEXT, reply))


def ours(delivery: Any, url: str, is_worker: bool, ready: Callable[[], None]) -> Accept:
    import django
    from celery import Celery
    from django.conf import settings
    from django.core.management import call_command

    from chat_state import Channel, Message, StoreConfig, Thread, TranscriptsConfig, signals
    from example_project.environment import database_from_url

    database = database_from_url(url) | {"CONN_MAX_AGE": 600}
    settings.configure(INSTALLED_APPS=["chat_state"], DATABASES={"default": database})
    os.environ["DJANGO_SETTINGS_MODULE"] = "configured"  # For Celery's support of Django.
    app = Celery(broker=os.environ["BROKER"])
    app.conf.update(worker_prefetch_multiplier=1, CELERY_DB_REUSE_MAX=1000)
    app.set_default()
    app.autodiscover_tasks()
    django.setup()
    call_command("migrate", verbosity=0)
    config = StoreConfig(concurrency="serial", transcripts=TranscriptsConfig(), dedup_ttl=3600)
    bot, events = Channel("bot", delivery=delivery, store=config), dict[str | None, str]()

    @bot.on_message
    def turn(thread: Thread, message: Message) -> None:
        events[thread.turn_id] = message.id
        thread.set_state(counted(thread.state(), message.id))
        reply = thread.once("model", lambda: TEXT)
        thread.once("post", lambda: "ts")
        thread.transcript.append(reply)

    signals.turn_finished.connect(
        lambda turn_id, **_: mark("done", events.pop(turn_id)), weak=False
    )
    ready()
    if is_worker:
        quiet = ("--without-gossip", "--without-mingle", "--without-heartbeat", "-l", "error")
        app.worker_main(["worker", "-c", "1", *quiet])
    who: Any = {"conversation": "c", "actor": "U1", "is_mention": True}
    return lambda event: bot.dispatch(Message(id=event, text=TEXT, **who))


def procrastinate(url: str, is_worker: bool, ready: Callable[[], None]) -> Accept:
    import procrastinate

    logging.getLogger("procrastinate").setLevel(logging.ERROR)
    connector = procrastinate.PsycopgConnector if is_worker else procrastinate.SyncPsycopgConnector
    app: Any = procrastinate.App(connector=connector(conninfo=url))
    db = psycopg.connect(url, autocommit=True)

    def turn(event: str) -> None:
        done = {name for (name,) in db.execute("SELECT name FROM steps WHERE event = %s", [event])}
        for name, result in (("model", TEXT), ("post", "ts")):
            if name not in done:
                db.execute(
                    "INSERT INTO steps VALUES (%s, %s, %s)", [event, name, json.dumps(result)]
                )
        with db.transaction():
            save(db.execute, event, TEXT)

    task, finish = app.task(name="turn")(turn), app.job_manager.finish_job

    async def finish_and_mark(job: Any, **options: Any) -> None:
        await finish(job=job, **options)
        mark("done", job.task_kwargs["event"])

    def accept(event: str) -> None:
        with db.transaction():
            if db.execute("INSERT INTO seen VALUES (%s) ON CONFLICT DO NOTHING", [event]).rowcount:
                task.configure(lock="c", connection=db).defer(event=event)

    if is_worker:
        db.execute(app.schema_manager.get_schema())
        app.job_manager.finish_job = finish_and_mark
        ready()
        app.run_worker(concurrency=1)
    app.open()
    ready()
    return accept


def dbos(poll: float | None, url: str, is_worker: bool, ready: Callable[[], None]) -> Accept:
    """With no ``poll`` it runs in the accepting process, which wakes its queue."""
    from dbos import DBOS, DBOSClient, SetEnqueueOptions, SetWorkflowID, SQLAlchemyDatasource

    if poll and not is_worker:
        client: Any = DBOSClient(system_database_url=url, application_name="race")
        where = {"queue_name": "turns", "workflow_name": "turn", "queue_partition_key": "c"}
        ready()
        return lambda event: client.enqueue(where | {"workflow_id": event}, event)
    config: Any = {"name": "race", "system_database_url": url, "log_level": "ERROR"}
    instance: Any = DBOS(config=config | {"enable_otlp": False})
    source = SQLAlchemyDatasource.create("postgresql+psycopg:" + url.partition(":")[2])
    model, post = DBOS.step(name="model")(lambda: TEXT), DBOS.step(name="post")(lambda: "ts")

    @source.transaction(isolation_level="READ COMMITTED")
    def save_all(event: str, reply: str) -> None:
        save(source.sql_session().connection().exec_driver_sql, event, reply)

    @DBOS.workflow(name="turn")
    def turn(event: str) -> None:
        reply = model()
        post()
        save_all(event, reply)

    DBOS.launch()
    queue = DBOS.register_queue("turns", partition_concurrency=1, polling_interval_sec=poll or 1)
    finish = instance._sys_db.update_workflow_outcome

    def finish_and_mark(event: str, *arguments: Any, **options: Any) -> Any:
        result = finish(event, *arguments, **options)
        mark("done", event)
        return result

    def accept(event: str) -> None:
        with SetWorkflowID(event), SetEnqueueOptions(queue_partition_key="c"):
            queue.enqueue(turn, event)
        DBOS.wake_queue("turns")

    instance._sys_db.update_workflow_outcome = finish_and_mark
    ready()
    return accept


class Contender(NamedTuple):
    start: Callable[[str, bool, Callable[[], None]], Accept]
    has_worker: bool


CONTENDERS = {
    "Ours, inline": Contender(partial(ours, "inline"), False),
    "Ours, background": Contender(partial(ours, "background"), False),
    "Ours, Celery": Contender(partial(ours, "celery"), True),
    "Procrastinate's worker": Contender(procrastinate, True),
    "DBOS, in process": Contender(partial(dbos, None), False),
    "DBOS, a worker that polls every 10 ms": Contender(partial(dbos, 0.01), True),
}

if __name__ == "__main__":
    name, role = sys.argv[1:]
    is_ready = partial(mark, "ready", name + role)
    accept = CONTENDERS[name].start(
        os.environ["URL"].replace("postgres:", "postgresql:"), role == "worker", is_ready
    )
    for line in sys.stdin:
        mark("accept", line.strip())
        accept(line.strip())
