"""What the commands share."""

from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.core.management.base import BaseCommand, CommandError, CommandParser

from chat_state.exceptions import ChatStateError
from chat_state.runtime import registry
from chat_state.runtime.user_data import UserData


class ChatStateCommand(BaseCommand):
    def execute(self, *args: Any, **options: Any) -> Any:
        try:
            return super().execute(*args, **options)
        except (ChatStateError, ImproperlyConfigured) as error:
            raise CommandError(error) from error


class UserCommand(ChatStateCommand):
    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("user_id", help='As identify_user gives it, such as "slack:U123".')
        parser.add_argument(
            "--channel",
            action="append",
            help="Only this channel, which may be one that was removed. May be repeated.",
        )

    def homes(self, user_id: str, names: list[str] | None) -> list[UserData]:
        """Where the user's data may be. A channel that is gone may have used any store."""
        return [
            UserData.of(store, name, user_id)
            for name in names or registry.channels
            for store in (
                [registry.channels[name].store]
                if name in registry.channels
                else registry.all_stores().values()
            )
        ]


def describe(counts: dict[str, int]) -> str:
    return ", ".join(f"{kind}: {count}" for kind, count in counts.items())
