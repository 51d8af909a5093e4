from typing import Any

from django.core.management.base import CommandError

from chat_state.management.base import ChatStateCommand
from chat_state.runtime.setup import all_setups, all_stores
from chat_state.runtime.upkeep.sweeps import despite_outages
from chat_state.stores import encryption
from chat_state.stores.codec import with_newest_key


class Command(ChatStateCommand):
    help = "Bring all stored content to the newest key. Safe beside live traffic, and to stop."

    def handle(self, *, verbosity: int, **options: Any) -> None:
        if not encryption.keys():
            raise CommandError(f"{encryption.SETTING} has no key.")
        stores = all_stores()

        def rewrite(name: str) -> None:
            store = stores[name]
            store.storage.conversion.complete()
            scopes = [setup.scope for setup in all_setups() if setup.store is store]
            count = sum(store.rewrite(scopes, with_newest_key))
            if verbosity:
                self.stdout.write(f"Brought to the newest key in {name}: {count}")

        despite_outages(stores, rewrite)
