"""The support bot. A real project has one channel; the page compares the four modes."""

from datetime import timedelta

from django.conf import settings

from chat_state import (
    Action,
    Channel,
    FailedTurn,
    Message,
    Retry,
    StoreConfig,
    Thread,
    Timer,
    TranscriptsConfig,
)
from chat_state.contrib.pydantic_ai import stream
from example_project.support import script
from example_project.support.agent import agent


async def answer(thread: Thread, event: Message | Action) -> None:
    script.attempt.set(thread.attempt)
    await thread.asubscribe()
    labels = {"approve": "Approve", "deny": "Deny"}
    await thread.areply(stream(thread, agent, event, deps=thread), labels=labels)


def remind(thread: Thread, timer: Timer) -> None:
    thread.reply("Here is your reminder.")


def apologise(thread: Thread, failure: FailedTurn) -> None:
    thread.reply("Sorry, I could not answer that. An operator can retry it in the admin.")


channels: dict[str, Channel] = {}
for mode in ("serial", "interrupt", "parallel", "drop"):
    channels[mode] = channel = Channel(
        "support" if mode == "serial" else f"support-{mode}",
        delivery="celery" if settings.CELERY_BROKER_URL else "background",
        store=StoreConfig(
            concurrency=mode,
            debounce=0.2 if mode in ("serial", "interrupt") else None,
            retry=Retry(delay=1),
            lock_ttl=4,
            transcripts=TranscriptsConfig(retention=timedelta(days=30)),
        ),
    )
    channel.on_message(answer)
    channel.on_action("agent")(answer)
    channel.on_failure(apologise)
    channel.on_timer("remind")(remind)

support = channels["serial"]
