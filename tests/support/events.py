from uuid import uuid4

from chat_state import Click, Message
from chat_state.runtime.events.staff import StaffReply


def mention(text="hi", **fields):
    """Its id is its text, so the same text is the same event."""
    defaults = {"id": text, "conversation": "c", "actor": "U1", "is_mention": True}
    return Message(text=text, **defaults | fields)


def follow_up(text, **fields):
    return mention(text, is_mention=False, **fields)


def click(token, **fields):
    return Click(token=token, **{"id": uuid4().hex, "conversation": "c", "actor": "U1"} | fields)


def staff_reply(text, conversation="c", **fields):
    """A reply from the Inbox. Its id is its text."""
    data = {"content": text, "author": "Dana"}
    return StaffReply(id=text, conversation=conversation, name="staff", data=data, **fields)


def texts(entries):
    return [entry.text for entry in entries]


def burst(message):
    return texts([*message.earlier, message])
