"""The support bot. A real project has one channel; the page compares the four modes."""

from datetime import timedelta
from typing import Any

from django.conf import settings
from django.db.models.signals import post_save
from django.dispatch import receiver

from chat_state import (
    Action,
    Channel,
    FailedTurn,
    Message,
    Notice,
    Retry,
    StoreConfig,
    Thread,
    Timer,
    TranscriptsConfig,
)
from chat_state.contrib.pydantic_ai import stream
from example_project.support import script
from example_project.support.agent import agent
from example_project.support.models import Refund


async def answer(thread: Thread, event: Message | Action) -> None:
    script.attempt.set(thread.attempt)
    await thread.asubscribe()
    labels = {"approve": "Approve", "deny": "Deny"}
    await thread.areply(stream(thread, agent, event, deps=thread), labels=labels)


def remind(thread: Thread, timer: Timer) -> None:
    thread.reply("Here is your reminder.")


def tell_of_payout(thread: Thread, notice: Notice) -> None:
    thread.reply(f"The refund of order {notice.data} has been paid out.")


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
    channel.on_notice("paid out")(tell_of_payout)

support = channels["serial"]


@receiver(post_save, sender=Refund)
def on_refund_saved(instance: Refund, **_: Any) -> None:
    platform, _colon, actor = instance.user_id.partition(":")
    # Each chat has a random name, so only the channel that it is in has subscribed to it.
    for channel in channels.values() if instance.is_paid_out else ():
        if channel.thread(instance.conversation).is_subscribed():
            about: Any = {"conversation": instance.conversation, "platform": platform or "web"}
            notice = Notice(
                id=f"paid out {instance.pk}",
                name="paid out",
                data=instance.order,
                actor=actor,
                dedup_ttl=timedelta(days=30),
                **about,
            )
            channel.dispatch(notice)
