"""The support bot. A real project has one channel; the page compares the four modes."""

from datetime import timedelta
from functools import partial

from django.conf import settings
from django.dispatch import receiver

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
from chat_state.signals import turn_retrying
from example_project.support import page, refunds
from example_project.support.agent import Draft, RuleAgent, Ticket
from example_project.support.replies import ATOMIC, reply, show_received

OUTCOMES = {
    "refunded": "Order {} is refunded.",
    "refunded earlier": "Order {} was refunded earlier, and is not paid twice.",
    "declined": "Order {} will not be refunded.",
}


def answer(thread: Thread[Ticket], message: Message) -> None:
    thread.once("show", lambda: show_received(message), atomic=ATOMIC)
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
        thread.schedule("remind", after=draft["remind_after"])
    buttons = {}
    if draft["refund"] is not None:
        # Whoever asked may approve. A real shop would pass allowed=MANAGERS.
        buttons = thread.approval("refund", {"order": draft["refund"]}, choices=["approve", "deny"])
    reply(thread, draft["text"], buttons)


def remind(thread: Thread[Ticket], timer: Timer) -> None:
    reply(thread, "Here is your reminder.")


def refund(thread: Thread[Ticket], action: Action) -> None:
    thread.once("show", lambda: show_received(action), atomic=ATOMIC)
    order, approved = action.data["order"], action.choice == "approve"
    settle = partial(refunds.settle, thread, str(thread.user_id), order, approved=approved)
    outcome = thread.once("pay", settle, atomic=ATOMIC)
    changes = {"stage": "declined" if outcome == "declined" else "refunded", "order": order}
    thread.update_state(lambda ticket: (ticket or Ticket()).model_copy(update=changes))
    reply(thread, OUTCOMES[outcome].format(order))


def apologise(thread: Thread[Ticket], failure: FailedTurn) -> None:
    reply(thread, "Sorry, I could not answer that. An operator can retry it in the admin.")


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
    if settings.AGENT_MODEL:
        from example_project.support import model

        channel.on_message(model.answer)
        channel.on_action("agent")(model.answer)
    else:
        channel.on_message(answer)
    channel.on_failure(apologise)
    channel.on_timer("remind")(remind)
    channel.on_action("refund")(refund)

support = channels["serial"]


@receiver(turn_retrying)
def show_retry(conversation: str, attempt: int, pause: float, **kwargs: object) -> None:
    if conversation.startswith("web:"):
        page.show_note(conversation, f"Attempt {attempt} failed. The next is in {pause:.1f} s.")
