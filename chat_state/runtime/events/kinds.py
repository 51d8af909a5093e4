"""The kinds of event. A new one is listed here."""

from typing import TypeAlias

from chat_state.runtime.events.click import Click, ClickPayload
from chat_state.runtime.events.message import Message, MessagePayload
from chat_state.runtime.events.notice import Notice, NoticePayload
from chat_state.runtime.events.payload import Payload
from chat_state.runtime.events.staff import StaffDecisionPayload, StaffReplyPayload
from chat_state.runtime.events.timer import Timer, TimerPayload

KINDS: tuple[type[Payload], ...] = (
    StaffDecisionPayload,
    StaffReplyPayload,
    NoticePayload,
    TimerPayload,
    ClickPayload,
    MessagePayload,
)
"""The payload classes. A stored payload is of the first kind whose ``marker`` it has."""

Event: TypeAlias = Message | Click | Notice
"""What ``dispatch`` takes."""
AnyEvent: TypeAlias = Event | Timer
