"""The support bot. A real project has one channel; the page compares the three modes."""

from datetime import timedelta

from django.conf import settings

from chat_state import Action, Channel, Message, StoreConfig, Thread, TranscriptsConfig
from example_project.support.agent import Draft, RuleAgent, Ticket
from example_project.support.models import Refund
from example_project.support.replies import post


def answer(thread: Thread[Ticket], message: Message) -> None:
    thread.subscribe()
    earlier = [entry.text for entry in thread.transcript.last(20)[:-1] if entry.role == "user"]
    ticket = thread.state() or Ticket()
    draft: Draft = thread.once("draft", lambda: thread.agent.run(message.text, ticket, earlier))

    def advance(ticket: Ticket | None) -> Ticket:
        ticket = ticket or Ticket()
        ticket.messages += 1
        if draft["refund"] is not None:
            ticket.stage, ticket.order = "review", draft["refund"]
        elif draft["needs_order"]:
            ticket.stage = "needs_order"
        return ticket

    thread.update_state(advance)
    buttons = {}
    if draft["refund"] is not None:
        # Whoever asked may approve. A real shop would pass allowed=MANAGERS.
        buttons = thread.approval("refund", {"order": draft["refund"]}, choices=["approve", "deny"])
    thread.once("post", lambda: post(message, draft["text"], buttons))
    thread.transcript.append(draft["text"])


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
for mode in ("serial", "parallel", "drop"):
    channels[mode] = channel = Channel(
        "support" if mode == "serial" else f"support-{mode}",
        agent=RuleAgent,
        delivery="celery" if settings.CELERY_BROKER_URL else "inline",
        store=StoreConfig(
            state=Ticket,
            concurrency=mode,
            lock_ttl=5,
            transcripts=TranscriptsConfig(retention=timedelta(days=30), max_per_user=500),
        ),
    )
    channel.on_message(answer)
    channel.on_action("refund")(refund)

support = channels["serial"]
