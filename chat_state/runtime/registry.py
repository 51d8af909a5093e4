"""The project's channels."""

from django.core.exceptions import ImproperlyConfigured

from chat_state.runtime import setup
from chat_state.runtime.channel import Channel

channels: dict[str, Channel] = setup.channels


def setup_of(name: str) -> setup.Setup:
    """For a worker that has been given a channel's name."""
    if name not in channels:
        raise ImproperlyConfigured(
            f"This worker knows no channel {name!r}. Define it in an installed app's bots.py."
        )
    return channels[name].setup
