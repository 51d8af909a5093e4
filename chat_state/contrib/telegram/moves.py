"""A group that becomes a supergroup gets a new chat id. Its conversation keeps the key that it had.

So nothing stored has to move. The store keeps only which two ids are one chat.
"""

from dataclasses import replace
from typing import Any, TypeVar

from chat_state import Channel, Click, Message
from chat_state.contrib.telegram.address import Address, bot_of
from chat_state.contrib.telegram.events import UNKNOWN_ID

E = TypeVar("E", Message, Click)


def note(channel: Channel[Any], bot: str, old: int, new: int) -> None:
    channel.store.set(_key(channel, bot, "to", old), new)
    # A supergroup that has begun a conversation of its own keeps that.
    own = channel.thread(Address(new).key(bot))
    if own.state() is None and not (own.is_subscribed() or own.transcript.last(1, everyone=True)):
        channel.store.set(_key(channel, bot, "from", new), old)


def present_chat(channel: Channel[Any], bot: str, chat: int) -> int:
    return int(channel.store.get(_key(channel, bot, "to", chat), chat)) if chat < 0 else chat


def in_first_conversation(channel: Channel[Any], event: E) -> E:
    """Move a supergroup's event to the conversation that it had as a group, if it had one.

    The event's id and actor are mapped too: the supergroup numbers its messages afresh, and its
    anonymous admins act under its id.
    """
    bot, chat = bot_of(event.conversation), Address.of(event.conversation).chat_id
    old = channel.store.get(_key(channel, bot, "from", chat)) if chat < 0 else None
    return event if old is None else _moved(event, old)


def _moved(event: E, old: int) -> E:
    address, quote = Address.of(event.conversation), getattr(event, "quote", None)
    return replace(
        event,
        id=event.id if event.id == UNKNOWN_ID else f"{address.chat_id}:{event.id}",
        conversation=address._replace(chat_id=old).key(bot_of(event.conversation)),
        actor=str(old) if event.actor == str(address.chat_id) else event.actor,
        **({"quote": _moved(quote, old)} if quote else {}),
    )


def _key(channel: Channel[Any], bot: str, direction: str, chat: int) -> str:
    return f"chat_state:telegram:{channel.scope.id}:{bot}:{direction}:{chat}"
