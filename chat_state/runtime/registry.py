"""The project's channels."""

from django.core.exceptions import ImproperlyConfigured

from chat_state.runtime import setup
from chat_state.runtime.channel import Channel

channels: dict[str, Channel] = setup.channels


def setup_of(name: str) -> setup.Setup:
    """Return the ``Setup`` of the channel with this name, for a worker that has only the name."""
    if name not in channels:
        raise ImproperlyConfigured(
            f"This worker knows no channel {name!r}. Define it in an installed app's bots.py."
        )
    return channels[name].setup
