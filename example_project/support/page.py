"""The web page as a chat platform: the lines that it shows."""

from chat_state import Click, Message, Outcome, Thread
from example_project.support.models import Line


def show_event(event: Message | Click, outcome: Outcome = Outcome.QUEUED) -> None:
    """The view calls this after ``dispatch``, and the turn does too, in case the view died."""
    if event.platform != "web":
        return
    fields = {"conversation": event.conversation, "event_id": event.id, "outcome": outcome.value}
    if isinstance(event, Message):
        line = Line(kind="user", text=event.text, **fields)
    else:
        line = Line(kind="click", text=event.data, buttons={"clicked": event.token}, **fields)
    if outcome is Outcome.QUEUED:
        line.key = f"{event.conversation}:{event.id}"
    Line.objects.bulk_create([line], ignore_conflicts=True)


def show_reply(thread: Thread, text: str, buttons: dict[str, str]) -> None:
    line = Line(conversation=thread.conversation, kind="bot", text=text, buttons=buttons)
    line.key = thread.turn_id  # A turn replies once.
    Line.objects.bulk_create([line], ignore_conflicts=True)


def show_note(conversation: str, text: str) -> None:
    Line.objects.create(conversation=conversation, kind="note", text=text)
