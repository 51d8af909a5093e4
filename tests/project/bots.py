import asyncio
import os
import time

from django.conf import settings
from django.db import connection

from chat_state import Channel, Message, StoreConfig, TranscriptsConfig
from chat_state.contrib import slack, telegram
from chat_state.exceptions import RetryLater
from chat_state.models import Subscription
from chat_state.testing.helpers import wait_until
from tests.support.events import burst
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
    if "trace" in orders:
        from opentelemetry.trace import get_current_span

        tape.add("trace", get_current_span().get_span_context().trace_id)
    if "orm" in orders:
        with connection.cursor() as cursor:
            cursor.execute("SELECT pg_backend_pid()")
            tape.add("backend", cursor.fetchone()[0])
    thread.update_state(lambda seen: [*(seen or []), message.text])
    tape.add("end", message.text)


async def converse(thread, message):
    """The agent of tests/delivery/test_processes.py."""
    orders = message.data or {}
    tape.add("start", message.text, thread.attempt, os.getpid(), time.monotonic())
    if "fail" in orders and thread.attempt == 1:
        raise RetryLater(orders["fail"])
    if "remind" in orders:
        await thread.aschedule("remind", time.time() + orders["remind"], after=orders["remind"])
    if "ask" in orders:
        tokens = await thread.aapproval("pay", message.text, choices=["yes"], timeout=orders["ask"])
        tape.add("asked", thread.conversation, tokens["yes"], time.monotonic() + orders["ask"])
    try:
        while "until" in orders and not tape.read(orders["until"]):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
    except asyncio.CancelledError:
        tape.add("cancelled", message.text)
        raise
    await thread.aset_state(message.text)  # An interrupted turn that has yet to notice ends here.
    tape.add("end", *burst(message))


async def answer_on_the_loop(thread, message):
    async def reply():
        tape.add("start", message.text, thread.attempt, os.getpid(), time.monotonic())
        while not tape.read("go"):  # noqa: ASYNC110  # Another process writes it.
            await asyncio.sleep(0.02)
        tape.add("reply", message.text)

    await thread.aonce("reply", reply)
    await Subscription.objects.acount()
    tape.add("end", message.text)


def reply_at_length(thread, event):
    """The bot of tests/platforms/test_reply_deliveries.py. Its first stream breaks."""

    def chunks():
        for number in range(60):
            time.sleep(0.03)
            yield "<!here> @all " + "word " * 11
            if (thread.attempt, number) == (1, 5):
                raise RetryLater(1.5)

    if thread.conversation.startswith("slack"):
        from slack_sdk import WebClient

        platform, client = slack, WebClient("xoxb-1", base_url=settings.API_URL)
    else:
        platform, client = telegram, telegram.Client("1:a", api_url=settings.API_URL)
    if isinstance(event, Message):
        buttons = thread.approval("ask", None, choices=["yes"], timeout=1)
        platform.reply(thread, client, chunks(), buttons=buttons)
    else:
        platform.reply(thread, client, "Too late")
        tape.add("end")


HANDLERS = {"async": answer_on_the_loop, "agent": converse, "replier": reply_at_length}
for name, (delivery, options) in settings.BOTS.items():
    kept = {"transcripts": TranscriptsConfig()} if options.get("transcripts") else {}
    channel = Channel(name, delivery=delivery, store=StoreConfig(**options | kept))
    channel.on_message(HANDLERS.get(name, answer))
    channel.on_action("ask")(reply_at_length)
    channel.on_timer("remind")(lambda thread, timer: tape.add("late", time.time() - timer.data))
    channel.on_action("pay")(lambda thread, action: tape.add("decided", action.data, action.choice))
    channel.on_notice("told")(lambda thread, notice: tape.add("told", notice.data))
