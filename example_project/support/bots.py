"""The support bot. A real project has one channel; the page compares the four modes."""

from datetime import timedelta

from django.conf import settings
from django.dispatch import receiver

from chat_state import (
    Action,
    Channel,
    Message,
    Retry,
    StoreConfig,
    Thread,
    Timer,
    TranscriptsConfig,
)
from chat_state.signals import turn_retrying
from example_project.support.agent import Draft, RuleAgent, Ticket
from example_project.support.models import Line, Refund
from example_project.support.replies import post


def answer(thread: Thread[Ticket], message: Message) -> None:
    thread.subscribe()
    burst = [each.text for each in (*message.earlier, message)]
    history = thread.transcript.last(20 + len(burst))[: -len(burst)]
    earlier = [entry.text for entry in history if entry.role == "user"]
    ticket = thread.state() or Ticket()
    draft: Draft = thread.once(
        "draft", lambda: thread.agent.run(" ".join(burst), ticket, earlier, thread.attempt)
    )

    def advance(ticket: Ticket | None) -> Ticket:
        ticket = ticket or Ticket()
        ticket.messages += len(burst)
        if draft["refund"] is not None:
            ticket.stage, ticket.order = "review", draft["refund"]
        elif draft["needs_order"]:
            ticket.stage = "needs_order"
        return ticket

    thread.update_state(advance)
    if draft["remind_after"] is not None:
        thread.schedule("remind", message.data, after=draft["remind_after"])
    buttons = {}
    if draft["refund"] is not None:
        # Whoever asked may approve. A real shop would pass allowed=MANAGERS.
        buttons = thread.approval("refund", {"order": draft["refund"]}, choices=["approve", "deny"])
    thread.once("post", lambda: post(message, draft["text"], buttons))
    thread.transcript.append(draft["text"])


def remind(thread: Thread[Ticket], timer: Timer) -> None:
    text = "Here is your reminder."
    thread.once("post", lambda: post(timer, text, {}))
    thread.transcript.append(text)


def refund(thread: Thread[Ticket], action: Action) -> None:
    order, approved = action.data["order"], action.choice == "approve"
    if approved:
        key = f"{thread.turn_id}:refund"  # Each payment of a turn needs a key of its own.
        Refund.objects.get_or_create(
            idempotency_key=key, conversation=thread.conversation, order=order
        )
    outcome = {"stage": "refunded" if approved else "declined", "order": order}
    thread.update_state(lambda ticket: (ticket or Ticket()).model_copy(update=outcome))
    text = f"Order {order} is refunded." if approved else f"Order {order} will not be refunded."
    thread.once("post", lambda: post(action.click, text, {}))
    thread.transcript.append(text)


channels: dict[str, Channel[Ticket]] = {}
for mode in ("serial", "interrupt", "parallel", "drop"):
    channels[mode] = channel = Channel(
        "support" if mode == "serial" else f"support-{mode}",
        agent=RuleAgent,
        delivery="celery" if settings.CELERY_BROKER_URL else "background",
        store=StoreConfig(
            state=Ticket,
            concurrency=mode,
            debounce=0.5 if mode in ("serial", "interrupt") else None,
            retry=Retry(delay=1),
            lock_ttl=5,
            transcripts=TranscriptsConfig(retention=timedelta(days=30), max_per_user=500),
        ),
    )
    channel.on_message(answer)
    channel.on_timer("remind")(remind)
    channel.on_action("refund")(refund)

support = channels["serial"]


@receiver(turn_retrying)
def show_retry(conversation: str, attempt: int, pause: float, **kwargs: object) -> None:
    if conversation.startswith("web:"):
        text = f"Attempt {attempt} failed. The next is in {pause:.1f} s."
        Line.objects.create(conversation=conversation, kind="note", text=text)
