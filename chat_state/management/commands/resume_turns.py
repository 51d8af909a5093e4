from typing import Any

from django.core.management.base import CommandError, CommandParser

from chat_state.management.base import ChatStateCommand
from chat_state.runtime import registry, sweeps


class Command(ChatStateCommand):
    """``manage.py resume_turns``."""

    help = "Run the turns that are due, such as those of a worker that died."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--channel", action="append", help="Only this one. May be repeated.")

    def handle(self, *, channel: list[str] | None, verbosity: int, **options: Any) -> None:
        if unknown := set(channel or ()) - registry.channels.keys():
            raise CommandError(f"No bots.py defines the channel {min(unknown)!r}.")

        def resume(name: str) -> None:
            count = registry.channels[name].resume()
            if verbosity:
                self.stdout.write(f"{name}: ran {count} turn{'' if count == 1 else 's'}")

        sweeps.despite_outages(channel or list(registry.channels), resume)
