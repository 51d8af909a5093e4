from time import monotonic
from typing import Any

from django.core.management.base import CommandParser

from chat_state.management.base import ChatStateCommand, describe
from chat_state.runtime.upkeep import sweeps
from chat_state.runtime.upkeep.stores import stores_with_data
from chat_state.stores import get_store
from chat_state.stores.base import BATCH_SIZE

_PROGRESS_EVERY = 2.0


class Command(ChatStateCommand):
    help = "Remove all that has expired, in every store. Safe beside live traffic and itself."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--dry-run", action="store_true", help="Only count.")
        parser.add_argument("--batch-size", type=int, default=BATCH_SIZE, metavar="N")
        parser.add_argument("--store", metavar="ALIAS", help="Only this CHAT_STATE alias.")

    def handle(
        self, *, dry_run: bool, batch_size: int, store: str | None, verbosity: int, **options: Any
    ) -> None:
        stores = {store: get_store(store)} if store else stores_with_data()
        reported_at = monotonic()

        def progress(kind: str, count: int) -> None:
            nonlocal reported_at
            if verbosity > 1 or (verbosity and monotonic() - reported_at > _PROGRESS_EVERY):
                reported_at = monotonic()
                self.stdout.write(f"  {kind}: {count} so far")
                self.stdout.flush()

        def clean(name: str) -> None:
            counts = sweeps.sweep(
                stores[name],
                "cleanup_expired",
                batch_size=batch_size,
                dry_run=dry_run,
                progress=progress,
            )
            if verbosity:
                verb = "Would remove" if dry_run else "Removed"
                self.stdout.write(f"{verb} from {name}: {describe(counts)}")

        sweeps.despite_outages(stores, clean)
