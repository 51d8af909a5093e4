"""Run as a script on the release that wrote format 1, this leaves one of everything and dies.

The test then imports the same bot, on today's code.
"""

import json
import os
import sys
from contextlib import suppress

from chat_state import Channel, Click, Message, StoreConfig, TranscriptsConfig, get_store

COMMIT = "7260f39"


def message(text, conversation, is_mention=True):
    return Message(id=text, conversation=conversation, text=text, actor="U1", is_mention=is_mention)


def click(id_, conversation, token):
    return Click(id=id_, conversation=conversation, token=token, actor="U1")


def make_bot(store, stop, **options):
    """Each effect goes into a list of the store, where the next release can count it."""
    transcripts = TranscriptsConfig(retention=3600, max_per_user=100)
    config = StoreConfig(adapter=store, concurrency="serial", transcripts=transcripts, **options)
    bot = Channel("bot", store=config)

    @bot.on_message
    def answer(thread, message):
        text = message.text
        draft = thread.once("draft", lambda: store.list_append("effects", text) and f"re: {text}")
        thread.once("count", lambda: thread.update_state(lambda n: (n or 0) + 1))
        thread.once("note", lambda: thread.transcript.append(f"note: {text}"))
        store.list_append(f"tokens of {text}", thread.approval("pay", text, choices=["yes", "no"]))
        thread.transcript.append(draft)
        stop(bot, message)
        thread.subscribe()
        thread.transcript.append(f"done: {text}")

    @bot.on_action("pay")
    def pay(thread, action):
        thread.once("pay", lambda: store.list_append("effects", f"{action.choice} {action.data}"))
        stop(bot, action)

    return bot


def stop(bot, subject):
    text = getattr(subject, "text", None) or f"click {subject.data}"
    if text == "running":
        bot.dispatch(message("waiting", "busy"))
        bot.dispatch(message("follow-up", "busy", is_mention=False))
        os._exit(0)
    if text in ("failed", "click pay fails"):
        raise ZeroDivisionError


def fill(store):
    store.set("value", {"odd": "\0\ud800"}, 3600)
    store.subscribe("own")
    store.acquire_lock("lock", owner="old", ttl=3600)
    for item in (1, 2):
        store.list_append("list", item, ttl=3600)
        store.enqueue("queue", item)
    bot = make_bot(store, stop, lock_ttl=2, dedup_ttl=3600)
    for text in ("pending", "decided", "pay fails", "failed"):
        with suppress(ZeroDivisionError):
            bot.dispatch(message(text, text))
            if text != "pending":
                bot.dispatch(click("first", text, store.list_range(f"tokens of {text}")[0]["yes"]))
    bot.dispatch(message("running", "busy"))


def use_as_format_2(store):
    """That release read format 1 where it lay, and so left a mixture."""
    bot = make_bot(store, stop)
    bot.thread("pending", user_id="web:U2").transcript.append("newer")
    store.storage.turns.busy(bot.scope)


if __name__ == "__main__":
    import django
    from django.conf import settings
    from django.core.management import call_command

    assert sys.modules["chat_state"].__file__.startswith(os.getcwd())
    settings.configure(**json.loads(sys.argv[1]))
    django.setup()
    call_command("migrate", verbosity=0)
    if sys.argv[2:]:
        sys.exit(use_as_format_2(get_store()))
    fill(get_store())
    sys.exit("The running turn did not stop the process")
