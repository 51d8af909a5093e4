"""A process that runs many turns at once, each of its own tenant, and prints what they saw wrongly.

A seed chooses what each turn does. Run it as ``python -m tests.crowds.mixed_turns SEED TURNS``.
"""

import asyncio
import json
import random
import sys
import threading
from collections import Counter
from contextlib import suppress
from uuid import uuid4

import django

django.setup()

from asgiref.sync import sync_to_async  # noqa: E402
from django.db import connection, models, transaction  # noqa: E402
from django.db.backends.signals import connection_created  # noqa: E402
from django.utils import timezone, translation  # noqa: E402
from psycopg import sql  # noqa: E402
from pydantic_ai import Agent  # noqa: E402
from pydantic_ai.models.test import TestModel  # noqa: E402

from chat_state import Channel, Retry, StoreConfig, TranscriptsConfig  # noqa: E402
from chat_state.contrib.pydantic_ai import run  # noqa: E402
from chat_state.runtime.delivery.wakes import wakes  # noqa: E402
from chat_state.testing import capture_replies  # noqa: E402
from chat_state.testing.helpers import wait_until  # noqa: E402
from tests.support.events import mention  # noqa: E402

RUN = uuid4().hex[:8]
HAS_TENANTS = hasattr(connection, "set_schema")
LOCALES = [("de", "Asia/Tokyo"), ("fr", "Europe/Paris"), ("ja", "America/Lima")]
wrong, written, ended, drivers = [], [], set(), set()
peaks = Counter()


class Note(models.Model):
    tenant = models.TextField()

    class Meta:
        app_label, db_table, managed = "mixed", f"note_{RUN}", False


class Session(models.Model):
    """A view in each schema, by which the ORM can ask what its session holds."""

    home, setting, locks = models.TextField(), models.TextField(), models.TextField()

    class Meta:
        app_label, db_table, managed = "mixed", f"session_{RUN}", False


def create(schema):
    with connection.cursor() as cursor:
        cursor.execute(f"""
            CREATE SCHEMA IF NOT EXISTS {schema};
            CREATE TABLE {schema}.note_{RUN} (id serial PRIMARY KEY, tenant text);
            CREATE VIEW {schema}.session_{RUN} AS SELECT n AS id, '{schema}' AS home,
              coalesce(current_setting('app.tenant', true), '') AS setting,
              (SELECT coalesce(string_agg(objid::text, ' '), '') FROM pg_locks
               WHERE locktype = 'advisory' AND pid = pg_backend_pid()) AS locks
            FROM generate_series(1, 3) n
        """)


class Tenant:
    """One attempt of one turn. Each method is something that a handler may do."""

    def __init__(self, seed, number):
        self.number, self.name = number, f"t{number}_{RUN}"
        self.random = random.Random(f"{seed} {number}")
        self.locale = self.random.choice(LOCALES)
        self.fate = self.random.choice(["ends", "ends", "fails", "stopped"])
        self.home, self.setting, self.locks = "public", "", ""

    def select(self):
        translation.activate(self.locale[0]), timezone.activate(self.locale[1])
        if HAS_TENANTS:
            connection.set_schema(self.name)
            self.home = self.name

    def check(self, session):
        locale = translation.get_language(), timezone.get_current_timezone_name()
        seen = (session.home, session.setting, session.locks, *locale)
        if seen != (self.home, self.setting, self.locks, *self.locale):
            wrong.append([self.name, seen])

    def query(self):
        self.check(Session.objects.first())

    def write(self):
        Note.objects.create(tenant=self.name)
        written.append((self.home, self.name))

    def raw_cursor(self):
        with connection.cursor() as cursor:
            cursor.execute(
                sql.SQL("SET search_path = {}, public").format(sql.Identifier(self.name))
            )
            cursor.execute("SELECT set_config('app.tenant', %s, false)", [self.name])
            cursor.execute("SELECT pg_advisory_lock(%s)", [self.number])
        self.home, self.setting, self.locks = self.name, self.name, str(self.number)

    def close(self):
        connection.close()
        self.home, self.setting, self.locks = self.name if HAS_TENANTS else "public", "", ""

    def transactions(self):
        with transaction.atomic():
            self.write(), self.query()
        with suppress(ZeroDivisionError), transaction.atomic():
            Note.objects.create(tenant="rolled back")
            self.query(), 1 / 0

    def words(self):
        for session in Session.objects.iterator(chunk_size=1):
            yield str(self.check(session))

    def sync_work(self, thread, name):
        return [
            *(self.query, self.write, self.raw_cursor, self.close, self.transactions),
            lambda: next(self.words()),
            lambda: thread.once(name, self.query),
            lambda: thread.once(name, self.write, atomic=True),
            lambda: thread.reply(self.words()),
        ]

    def async_work(self, thread, message, name):
        async def iterate():
            async for session in Session.objects.aiterator(chunk_size=1):
                self.check(await asyncio.sleep(0.01, session))

        async def async_tool():
            self.check(await Session.objects.afirst())

        tools = [self.query, self.write, self.transactions, async_tool]
        return [
            *map(sync_to_async, self.sync_work(thread, name)),
            iterate,
            lambda: asyncio.sleep(0.05),
            sync_to_async(self.query, thread_sensitive=False),
            lambda: asyncio.to_thread(self.write),
            lambda: thread.aonce(name, self.query),
            lambda: thread.aonce(name, self.write, atomic=True),
            lambda: thread.areply(self.words()),
            lambda: run(thread, Agent(TestModel(), tools=tools), message, name=name),
        ]


def make_channel(name):
    store = StoreConfig(transcripts=TranscriptsConfig(), retry=Retry(attempts=1))
    return Channel(name, delivery="background", store=store)


sync_bot, async_bot = make_channel("sync"), make_channel("async")


@sync_bot.on_message
def answer(thread, message):
    (tenant := Tenant(*message.data)).select()
    try:
        for number in range(6):
            tenant.random.choice(tenant.sync_work(thread, str(number)))()
        if tenant.fate == "stopped":
            sync_bot.cancel(thread.conversation)
        assert tenant.fate != "fails", "as planned"
    finally:
        tenant.query(), tenant.write()
        ended.add(tenant.number)


def stop(conversation):
    """As a request would."""
    async_bot.cancel(conversation)
    connection.close()


@async_bot.on_message
async def aanswer(thread, message):
    (tenant := Tenant(*message.data)).select()
    try:
        for number in range(6):
            await tenant.random.choice(tenant.async_work(thread, message, str(number)))()
        if tenant.fate == "stopped":
            threading.Thread(target=stop, args=[thread.conversation]).start()
            await asyncio.Event().wait()
        assert tenant.fate != "fails", "as planned"
    finally:
        await sync_to_async(tenant.query)(), await sync_to_async(tenant.write)()
        ended.add(tenant.number)


def open_drivers():
    return sum(not driver.closed for driver in drivers.copy())


def note_connection(connection, **_):
    if connection.alias == "default" and threading.current_thread().name.startswith("chat_state"):
        drivers.add(connection.connection)
        peaks["open"] = max(peaks["open"], open_drivers())


def main(seed, count):
    schemas = ["public", *(Tenant(seed, number).name for number in range(count))]
    for schema in schemas:
        create(schema)
    connection_created.connect(note_connection)
    with capture_replies(sync_bot), capture_replies(async_bot):
        for number in range(count):
            event = mention(conversation=str(number), actor=str(number), data=[seed, number])
            (async_bot if number % 3 else sync_bot).dispatch(event)
        wait_until(lambda: len(ended) == count and not (wakes.load or open_drivers()), 120)
    with connection.cursor() as cursor:
        cursor.execute(
            " UNION ALL ".join(f"SELECT '{s}', tenant FROM {s}.note_{RUN}" for s in schemas)
        )
        stored = cursor.fetchall()
    errors = [turn.error for bot in (sync_bot, async_bot) for turn in bot.failed()]
    report = {
        "seen wrongly": wrong,
        "rows out of place": [*(Counter(stored) - Counter(written))],
        "rows lost": [*(Counter(written) - Counter(stored))],
        "errors": [error for error in errors if "AssertionError: as planned" not in error],
        "most connections": peaks["open"],
    }
    print(json.dumps(report))


main(*map(int, sys.argv[1:]))
