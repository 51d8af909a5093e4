import asyncio
import os
import time

from django.conf import settings
from django.db import connection

from chat_state import Channel, StoreConfig
from chat_state.models import Subscription
from chat_state.testing.helpers import wait_until
from tests.support.processes import Tape

tape = Tape(settings.TAPE)


def answer(thread, message):
    orders = message.data or {}
    tape.add("start", message.text, thread.attempt, os.getpid(), time.monotonic())
    if "until" in orders:
        wait_until(lambda: tape.read(orders["until"]), 120)
    time.sleep(orders.get("work", 0))
    if "fail" in orders and thread.attempt <= orders["fail"]:
        raise ConnectionError("529")
    if "orm" in orders:
        with connection.cursor() as cursor:
            cursor.execute("SELECT pg_backend_pid()")
            tape.add("backend", cursor.fetchone()[0])
    thread.update_state(lambda seen: [*(seen or []), message.text])
    tape.add("end", message.text)


async def answer_on_the_loop(thread, message):
    async def reply():
        tape.add("start", message.text, thread.attempt, os.getpid(), time.monotonic())
        while not tape.read("go"):  # noqa: ASYNC110  # Another process writes it.
            await asyncio.sleep(0.02)
        tape.add("reply", message.text)

    await thread.aonce("reply", reply)
    await Subscription.objects.acount()
    tape.add("end", message.text)


for name, (delivery, options) in settings.BOTS.items():
    Channel(name, delivery=delivery, store=StoreConfig(**options)).on_message(
        answer_on_the_loop if name == "async" else answer
    )
