"""One process answers a crowd, and prints its figures. The turn has an async model call.

Each accepts the events in the way that is quickest for it. Our settings are the defaults.
"""

import asyncio
import json
import logging
import os
import resource
import sys
import threading
from collections.abc import Awaitable, Callable
from time import monotonic, process_time
from typing import Any

from benchmarks.contenders import TEXT, counted

MODEL_SECONDS = 2
ACCEPTING_AT_ONCE = 50
Accept = Callable[[str], Awaitable[object]]


class Crowd:
    def __init__(self, size: int) -> None:
        self.size, self._left, self._mutex = size, 0, threading.Lock()
        self._over, self.cpu_seconds = threading.Event(), 0.0

    def one_is_done(self, **ignored: object) -> None:
        with self._mutex:
            self._left -= 1
            if not self._left:
                self._over.set()

    async def time(self, accept: Accept) -> float:
        """From the first event's arrival to the commit that finishes the last turn.

        One turn comes before, so that no contender is timed while it imports and starts.
        """
        await self._answer(accept, ["first"])
        started_at, cpu_before = monotonic(), process_time()
        await self._answer(accept, [f"c{number}" for number in range(self.size)])
        self.cpu_seconds = process_time() - cpu_before
        return monotonic() - started_at

    async def _answer(self, accept: Accept, keys: list[str]) -> None:
        self._left, events = len(keys), iter(keys)
        self._over.clear()

        async def accept_some() -> None:
            for key in events:
                await accept(key)

        await asyncio.gather(*(accept_some() for _ in range(ACCEPTING_AT_ONCE)))
        await asyncio.to_thread(self._over.wait)


async def model() -> str:
    await asyncio.sleep(MODEL_SECONDS)
    return TEXT


async def post() -> str:
    return "ts"


def set_up_django(url: str) -> None:
    import django
    from django.conf import settings
    from django.core.management import call_command
    from django.db import connections

    from example_project.environment import database_from_url

    apps = ["chat_state", "django.contrib.contenttypes"]
    settings.configure(INSTALLED_APPS=apps, DATABASES={"default": database_from_url(url)})
    django.setup()
    call_command("migrate", verbosity=0)
    connections.close_all()


def ours(url: str, crowd: Crowd, uses_orm: bool = False) -> float:
    set_up_django(url)
    from django.contrib.contenttypes.models import ContentType

    from chat_state import Channel, Message, StoreConfig, Thread, TranscriptsConfig
    from chat_state.runtime.engine.attempt import Attempt

    config = StoreConfig(concurrency="serial", transcripts=TranscriptsConfig(), dedup_ttl=3600)
    bot = Channel("bot", delivery="background", store=config)

    @bot.on_message
    async def turn(thread: Thread, message: Message) -> None:
        if uses_orm:
            await ContentType.objects.acount()
        await thread.aset_state(counted(await thread.astate(), message.id))
        reply = await thread.aonce("model", model)
        await thread.aonce("post", post)
        await thread.transcript.aappend(reply)

    def accept(key: str) -> Awaitable[object]:
        event = Message(id=key, text=TEXT, conversation=key, actor=key, is_mention=True)
        return bot.adispatch(event)

    # As for Procrastinate. A receiver of turn_finished would cost each turn a call in a thread.
    def end_and_count(attempt: Attempt, error: BaseException | None) -> Any:
        ending = end(attempt, error)
        assert ending.result == "finished"
        crowd.one_is_done()
        return ending

    end, Attempt.end = Attempt.end, end_and_count  # type: ignore[method-assign,assignment]
    return asyncio.run(crowd.time(accept))


async def save(execute: Callable[..., Awaitable[Any]], key: str, state: Any, reply: str) -> None:
    upsert = "ON CONFLICT (conversation) DO UPDATE SET value = excluded.value"
    await execute(
        f"INSERT INTO state VALUES (%s, %s) {upsert}", (key, json.dumps(counted(state, key)))
    )
    rows = "(%s, 'user', %s), (%s, 'assistant', %s)"
    await execute(
        f"INSERT INTO history (conversation, role, text) VALUES {rows}", (key, TEXT, key, reply)
    )


READ_STATE = "SELECT value FROM state WHERE conversation = %s"


async def procrastinate(url: str, crowd: Crowd) -> float:
    import procrastinate

    logging.getLogger("procrastinate").setLevel(logging.ERROR)
    pool_size: Any = {"min_size": 8, "max_size": 8}
    connector: Any = procrastinate.PsycopgConnector(
        conninfo=url, configure=lambda db: db.set_autocommit(True), **pool_size
    )
    app: Any = procrastinate.App(connector=connector)

    async def query(sql: str, *params: object) -> list[Any]:
        async with connector.pool.connection() as db:
            cursor = await db.execute(sql, params)
            return await cursor.fetchall() if cursor.description else []

    async def turn(key: str) -> None:
        done = {name for (name,) in await query("SELECT name FROM steps WHERE event = %s", key)}
        for name, step in (("model", model), ("post", post)):
            if name not in done:
                result = json.dumps(await step())
                await query("INSERT INTO steps VALUES (%s, %s, %s)", key, name, result)
        async with connector.pool.connection() as db, db.transaction():
            row = await (await db.execute(READ_STATE, [key])).fetchone()
            await save(db.execute, key, row and row[0], TEXT)

    task, finish = app.task(name="turn")(turn), app.job_manager.finish_job

    async def finish_and_count(**options: Any) -> None:
        await finish(**options)
        crowd.one_is_done()

    async def accept(key: str) -> None:
        async with connector.pool.connection() as db, db.transaction():
            seen = await db.execute("INSERT INTO seen VALUES (%s) ON CONFLICT DO NOTHING", [key])
            if seen.rowcount:
                await task.configure(lock=key, connection=db).defer_async(key=key)

    app.job_manager.finish_job = finish_and_count
    await app.open_async()
    await app.schema_manager.apply_schema_async()
    worker = asyncio.create_task(app.run_worker_async(concurrency=1000))
    seconds = await crowd.time(accept)
    worker.cancel()
    return seconds


async def dbos(url: str, crowd: Crowd) -> float:
    """It starts each workflow at once. Its queues, which would keep the order, are slower."""
    from dbos import DBOS, AsyncSQLAlchemyDatasource, SetWorkflowID

    config: Any = {"name": "race", "system_database_url": url, "log_level": "ERROR"}
    DBOS(config=config | {"enable_otlp": False})
    source = await AsyncSQLAlchemyDatasource.create("postgresql+psycopg:" + url.partition(":")[2])
    ask, send = DBOS.step(name="model")(model), DBOS.step(name="post")(post)

    @source.transaction(isolation_level="READ COMMITTED")
    async def save_all(key: str, reply: str) -> None:
        execute = (await source.sql_session().connection()).exec_driver_sql
        row = (await execute(READ_STATE, (key,))).fetchone()
        await save(execute, key, row and row[0], reply)

    @DBOS.workflow(name="turn")
    async def turn(key: str) -> None:
        reply = await ask()
        await send()
        await save_all(key, reply)

    running = set()

    def count(done: asyncio.Future[None]) -> None:
        done.result()
        crowd.one_is_done()

    async def accept(key: str) -> None:
        with SetWorkflowID(key):
            running.add(task := asyncio.ensure_future(turn(key)))
        task.add_done_callback(count)

    DBOS.launch()
    return await crowd.time(accept)


CONTENDERS: dict[str, Callable[[str, Crowd], float]] = {
    "Ours": ours,
    "Ours, with an ORM query": lambda url, crowd: ours(url, crowd, uses_orm=True),
    "Procrastinate": lambda url, crowd: asyncio.new_event_loop().run_until_complete(
        procrastinate(url, crowd)
    ),
    "DBOS": lambda url, crowd: asyncio.new_event_loop().run_until_complete(dbos(url, crowd)),
}

if __name__ == "__main__":
    name, size, address = sys.argv[1:]
    crowd = Crowd(int(size))
    took = CONTENDERS[name](address.replace("postgres:", "postgresql:"), crowd)
    usage = resource.getrusage(resource.RUSAGE_SELF)
    print(
        json.dumps([took, crowd.cpu_seconds * 1000 / crowd.size, usage.ru_maxrss / 1024]),
        flush=True,
    )
    os._exit(0)
