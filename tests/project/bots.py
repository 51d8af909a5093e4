import os
import time

from django.conf import settings

from chat_state import Channel, StoreConfig
from chat_state.testing.helpers import wait_until
from tests.support.processes import Tape

tape = Tape(settings.TAPE)


def answer(thread, message):
    orders = message.data or {}
    tape.add("start", message.text, thread.attempt, os.getpid(), time.monotonic())
    if "until" in orders:
        wait_until(lambda: tape.read(orders["until"]), 120)
    time.sleep(orders.get("work", 0))
    thread.update_state(lambda seen: [*(seen or []), message.text])
    tape.add("end", message.text)


for name, (delivery, options) in settings.BOTS.items():
    Channel(name, delivery=delivery, store=StoreConfig(**options)).on_message(answer)
