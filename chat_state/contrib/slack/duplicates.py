"""Gives all copies of a message one id and conversation.

Slack can name one message in two ways. The store keeps the first name, and later events get that.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from chat_state import Channel, Click, Message
from chat_state.contrib.platforms import REDELIVERY_WINDOW, digest, parse
from chat_state.contrib.slack import shapes
from chat_state.contrib.slack.address import Address

E = TypeVar("E", Message, Click)


def as_first_seen(channel: Channel[Any], event: E, body: Mapping[str, Any]) -> E:
    """The event, in the conversation and with the id under which its first copy came."""
    store, address = channel.store, Address.of(event.conversation)
    prefix = f"chat_state:slack:{address.app}:{address.channel}"

    def first(key: str, value: Any, ttl: Any = None) -> Any:
        return value if store.set_if_absent(key, value, ttl) else store.get(key, value)

    if isinstance(event, Click):
        home = store.get(prefix, address.workspace)
        return replace(event, conversation=address._replace(workspace=home).key)
    envelope = parse(shapes.MessageEnvelope, body, "Slack")
    # An event in a shared channel comes for any one of the installations that can see it.
    if envelope.is_ext_shared_channel or event.data["enterprise_id"]:
        address = address._replace(workspace=first(prefix, address.workspace))
    id_ = event.id
    if send := envelope.event.client_msg_id:
        names = [event.id, address.key]
        id_, key = first(f"{prefix}:{digest(event.actor or '', send)}", names, REDELIVERY_WINDOW)
        address = Address.of(key)
    data = event.data | {"ts": id_, "thread_ts": address.thread_ts}
    return replace(event, id=id_, conversation=address.key, data=data)
