from typing import Any

from django.core.management.base import CommandError, CommandParser

from chat_state.management.base import ChatStateCommand
from chat_state.runtime.upkeep.rotation import encrypt_files, rotate
from chat_state.runtime.upkeep.stores import stores_with_data
from chat_state.runtime.upkeep.sweeps import despite_outages
from chat_state.stores import encryption


class Command(ChatStateCommand):
    help = "Bring all stored content to the newest key. Safe beside live traffic, and to stop."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument(
            "--removed-channel",
            action="append",
            help="Also cover this channel, which no bots.py defines any more. May be repeated.",
        )

    def handle(self, *, verbosity: int, removed_channel: list[str] | None, **options: Any) -> None:
        if not encryption.keys():
            raise CommandError(f"{encryption.SETTING} has no key.")
        stores, unreadable = stores_with_data(), []

        def rewrite(name: str) -> None:
            rotated = rotate(stores[name], removed_channel or ())
            if rotated.unreadable:
                unreadable.append(f"{rotated.unreadable} in {name}")
            if verbosity:
                self.stdout.write(f"Brought to the newest key in {name}: {rotated.rewritten}")

        despite_outages(stores, rewrite)
        encrypted, failures = encrypt_files(stores.values())
        if encrypted and verbosity:
            self.stdout.write(f"Files encrypted in STORAGES['chat_state']: {encrypted}")
        problems = []
        if unreadable:
            problems.append(
                f"No key in {encryption.SETTING} opens some content, which was left as it is: "
                f"{', '.join(unreadable)}."
            )
        if failures:
            problems.append(
                "Files in STORAGES['chat_state'] that are missing or may still be plain: "
                f"{failures}. The log has each error."
            )
        if problems:
            raise CommandError(f"{' '.join(problems)} All else is under the newest key.")
