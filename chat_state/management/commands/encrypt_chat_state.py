from typing import Any

from django.core.management.base import CommandError

from chat_state.management.base import ChatStateCommand
from chat_state.runtime.setup import all_stores
from chat_state.runtime.upkeep.rotation import rotate
from chat_state.runtime.upkeep.sweeps import despite_outages
from chat_state.stores import encryption


class Command(ChatStateCommand):
    help = "Bring all stored content to the newest key. Safe beside live traffic, and to stop."

    def handle(self, *, verbosity: int, **options: Any) -> None:
        if not encryption.keys():
            raise CommandError(f"{encryption.SETTING} has no key.")
        stores, unreadable = all_stores(), []

        def rewrite(name: str) -> None:
            rotated = rotate(stores[name])
            if rotated.unreadable:
                unreadable.append(f"{rotated.unreadable} in {name}")
            if verbosity:
                self.stdout.write(f"Brought to the newest key in {name}: {rotated.rewritten}")

        despite_outages(stores, rewrite)
        if unreadable:
            raise CommandError(
                f"No key in {encryption.SETTING} opens some content, which was left as it is: "
                f"{', '.join(unreadable)}. All else is under the newest key."
            )
