"""Run as a script on a release of format 2 or 3, this does what each line of its input says.

The test imports the same bot, on today's code.
"""

import json
import os
import sys

from chat_state import Channel, Click, Message, Retry, StoreConfig, TranscriptsConfig, get_store

COMMIT = "867bca4"


class Worker:
    """With Celery's eager mode, turns run in the caller, and bursts and retries wait."""

    def __init__(self, store):
        config = StoreConfig(
            adapter=store,
            concurrency="interrupt",
            debounce=1000,
            transcripts=TranscriptsConfig(),
            retry=Retry(attempts=2, delay=3000, max_delay=3000),
            dedup_ttl=3600,
        )
        self.store, self.bot = store, Channel("bot", store=config, delivery="celery")
        self.bot.on_message(self.answer)
        self.bot.on_timer("ring")(lambda thread, timer: self.note(thread, "rang", timer.data))
        self.bot.on_action("pay")(lambda t, action: self.note(t, action.choice, action.data))
        self.bot.on_failure(lambda t, failure: self.note(t, "sorry", failure.event.text))

    def note(self, thread, *what):
        thread.once("note", lambda: self.store.list_append(thread.conversation, what))

    def answer(self, thread, message):
        text = "+".join(each.text for each in (*message.earlier, message))
        thread.set_state([*(thread.state() or []), text])
        self.note(thread, "answered", text)
        thread.schedule("ring", text, after=50_000)
        tokens = thread.approval("pay", text, choices=["yes"], timeout=90_000)
        self.store.set_if_absent(f"token of {text}", tokens["yes"])
        thread.transcript.append(
            f"draft {thread.attempt}" if thread.attempt <= message.data else "ok"
        )
        if thread.attempt <= message.data:
            raise OSError
        thread.update_state(lambda state: [*state, "done"])

    def send(self, conversation, text, failures=0):
        fields = {"conversation": conversation, "actor": conversation, "data": failures}
        return self.bot.dispatch(Message(id=text, text=text, is_mention=True, **fields))

    def press(self, conversation, text):
        token = self.store.get(f"token of {text}")
        return self.bot.dispatch(
            Click(id=text, conversation=conversation, token=token, actor=conversation)
        )

    def resume(self):
        return self.bot.resume()

    def retry(self):
        return self.bot.retry_failed()

    def ending(self, conversation):
        entries = self.bot.transcripts.list(f"web:{conversation}")
        export = self.bot.export_user(f"web:{conversation}")
        return [
            self.store.list_range(conversation),
            self.bot.thread(conversation).state(),
            [entry.text for entry in entries],
            [len(export["turns"]), len(export["actions"])],
        ]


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
    worker = Worker(get_store())
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        if method == "wait":
            from chat_state.testing.time_travel import _skip_to_next_turn

            print(json.dumps(_skip_to_next_turn(worker.bot.setup, *arguments)), flush=True)
        else:
            print(json.dumps(getattr(worker, method)(*arguments)), flush=True)
