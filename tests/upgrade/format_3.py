"""Run as a script on the release that wrote format 3, this leaves what that one hid, and dies.

The test imports the same bot, on today's code.
"""

import json
import os
import sys

from django.db import connection, transaction

from chat_state import (
    Channel,
    Message,
    Notice,
    Retry,
    StoreConfig,
    TranscriptsConfig,
    get_store,
)
from chat_state.contrib import web
from chat_state.exceptions import RetryLater
from chat_state.stores.codec import load_json

COMMIT = "9461723"
SUMMARY = {"agent_run": {"has_summary": True, "parts": ["they said: secret"]}}


def message(text, conversation, actor="U1", **fields):
    fields = {"id": text, "is_mention": True} | fields
    return Message(conversation=conversation, text=text, actor=actor, **fields)


def make_bot(store, *, is_old):
    """With Celery's eager mode, turns run in the caller, and retries wait."""
    options = {"lock_ttl": 2, "dedup_ttl": 3600, "max_running_per_tenant": 50}
    config = StoreConfig(
        adapter=store, concurrency="serial", transcripts=TranscriptsConfig(), **options
    )
    bot = Channel("bot", store=config, delivery="celery")
    web.urls(bot)
    bot.on_action("pay")(lambda thread, action: None)
    bot.on_timer("ring")(lambda thread, timer: store.list_append("rang", timer.data))
    bot.on_notice("done")(lambda thread, notice: store.list_append("told", notice.data))

    def dying_stream():
        yield "Half"
        while not has_chunk():
            yield ""
        os._exit(0)

    def has_chunk():
        [turn] = store.storage.turns.unfinished(bot.scope.conversation(page(bot)))
        steps = store.storage.turns.contents(turn.id).steps.values()
        return any(load_json(step)["step_kind"] == "chunk" for step in steps)

    @bot.on_message
    def answer(thread, message):
        if message.text == "private":
            thread.set_state("of U1")
        elif message.text == "summarise":
            thread.transcript.append("", "tool", data=SUMMARY)
        elif message.text == "outage" and is_old:
            raise RetryLater(600)
        elif message.text == "dies" and is_old:
            thread.schedule("ring", "of the dead attempt", after=5000)
            thread.reply(dying_stream())
        elif message.text in ("outage", "dies"):
            store.list_append("answered", thread.conversation)

    return bot


def page(bot):
    return web.conversation("W", "chat")


def fill(store):
    bot = make_bot(store, is_old=True)
    store.set("value", 1), store.list_append("list", 2, ttl=3600), store.enqueue("queue", 3)
    bot.dispatch(message("private", "direct", is_private=True))
    bot.dispatch(message("secret", "group")), bot.dispatch(message("summarise", "group", "U2"))
    thread = bot.thread("group", user_id="web:U2")
    store.set("token", thread.callback("pay", 1, allowed=["U1", "U2"]))
    bot.dispatch(message("again", page(bot), "W", id=f"first {'a' * 40}"))
    for number in range(20):
        bot.dispatch(message("outage", f"parked {number}", f"P{number}"))
    with transaction.atomic():
        bot.dispatch(Notice(id="n", conversation="c", name="done", data="kept"))
        bot.thread("c").schedule("ring", "from the outbox", after=100)
        connection.run_on_commit.clear()
    bot.thread(page(bot)).schedule("ring", "backed up", after=100)
    bot.dispatch(message("dies", page(bot), "W"))


def fill_with_entries(store, count):
    append = make_bot(store, is_old=True).transcripts.append
    for number in range(count):
        user = f"u{number % 3}" if number % 2 else f"own {number}"
        append(user, str(number), role="user", conversation=f"c{number % 5}", platform="web")


def plain_bot(store):
    config = StoreConfig(adapter=store, concurrency="serial", retry=Retry(attempts=1))
    return Channel("plain", store=config, delivery="celery")


def requeue_and_die(store):
    bot = plain_bot(store)

    @bot.on_message
    def answer(thread, message):
        if message.text == "fail":
            raise ValueError
        bot.retry_failed(), os._exit(0)

    for text in ("fail", "requeue"):
        bot.dispatch(message(text, "c"))


if __name__ == "__main__":
    import django
    from celery import current_app
    from django.conf import settings
    from django.core.management import call_command

    assert sys.modules["chat_state"].__file__.startswith(os.getcwd())
    settings.configure(**json.loads(sys.argv[1]))
    django.setup()
    call_command("migrate", verbosity=0)
    current_app.conf.task_always_eager = True
    if sys.argv[2:] == ["requeue"]:
        requeue_and_die(get_store())
    if sys.argv[2:]:
        sys.exit(fill_with_entries(get_store(), int(sys.argv[2])))
    fill(get_store())
    sys.exit("The running turn did not stop the process")
