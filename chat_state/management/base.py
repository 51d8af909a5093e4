"""What the commands share."""

from collections.abc import Iterator
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.core.management.base import BaseCommand, CommandError, CommandParser

from chat_state.exceptions import ChatStateError
from chat_state.runtime import registry
from chat_state.runtime.upkeep.stores import stores_with_data
from chat_state.runtime.upkeep.users import UserData
from chat_state.stores.identity import identity_of


class ChatStateCommand(BaseCommand):
    """Shows our errors as a message, with no traceback."""

    def execute(self, *args: Any, **options: Any) -> Any:
        try:
            return super().execute(*args, **options)
        except (ChatStateError, ImproperlyConfigured) as error:
            raise CommandError(error) from error

    def channel_names(self, named: list[str] | None) -> list[str]:
        """Return the named channels, or all if none was named. An unknown name is an error."""
        if unknown := set(named or ()) - registry.channels.keys():
            raise CommandError(f"No bots.py defines the channel {min(unknown)!r}.")
        return named or list(registry.channels)


class UserCommand(ChatStateCommand):
    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("user_id", help='As identify_user gives it, such as "slack:U123".')
        parser.add_argument(
            "--channel",
            action="append",
            help="Only this channel, which may be one that was removed. May be repeated.",
        )

    def by_channel(self, user_id: str, names: list[str] | None) -> Iterator[UserData]:
        """Yield the user's data in each channel: in its own store, and then in every other.

        A channel may have moved, and a removed one may have been anywhere.
        """
        stores = {identity_of(each): each for each in stores_with_data().values()}
        for name in names or registry.channels:
            own = None
            if channel := registry.channels.get(name):
                if ":" not in user_id and not channel.setup.identify_user:
                    self.stderr.write(
                        f"In {name}, a user's id starts with their platform, as in web:{user_id}."
                    )
                own = identity_of(channel.store)
                yield UserData.in_channel(channel.setup, user_id)
            else:
                self.stderr.write(f"No bots.py defines the channel {name!r}. Taking it as removed.")
            others = (store for identity, store in stores.items() if identity != own)
            yield from (UserData.in_removed_channel(store, name, user_id) for store in others)

    @staticmethod
    def is_in_other_store(data: UserData) -> bool:
        """Whether the data's channel is defined, and has a different store now."""
        return data.setup is None and data.scope.channel in registry.channels


def describe(counts: dict[str, int]) -> str:
    return ", ".join(f"{kind}: {count}" for kind, count in counts.items())
