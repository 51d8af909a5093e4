"""A platform's edits and deletions, which may come out of order."""

import math
from typing import Any, NamedTuple

from chat_state import Channel, Message
from chat_state.contrib.platforms.payloads import REDELIVERY_WINDOW, store_key


class PlatformEdit(NamedTuple):
    """An edit of a user's message on a platform, or its deletion if ``at`` is not given."""

    message: Message
    """The message as it is after the edit."""
    at: float = math.inf
    """When the edit was made. A deletion has infinity, so it comes after all edits."""

    def apply(self, channel: Channel[Any]) -> None:
        """Edit or delete the message in the channel, unless a later change has been applied."""
        new, store, at = self.message, channel.store, min(self.at, 1e18)
        key = store_key("edited", channel.scope.id, new.conversation, new.id)
        with store.lock(key, ttl=10, wait=10):
            if store.get(key, 0) > at:
                return
            store.set(key, at, REDELIVERY_WINDOW)
            if self.at == math.inf:
                channel.delete_message(new.conversation, new.id, platform=new.platform)
            else:
                changes = {"platform": new.platform, "data": new.data, "actor": new.actor}
                channel.edit_message(new.conversation, new.id, new.text, **changes)
