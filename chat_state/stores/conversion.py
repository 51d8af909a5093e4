"""Brings what an earlier release stored outside a database to today's format, once."""

from collections.abc import Iterator
from time import monotonic

from chat_state.exceptions import StoreUnavailable
from chat_state.stores.blocking import MayBlock
from chat_state.stores.records import Scope

# Enough to find that a new store is empty, and short enough for a webhook to answer.
PATIENCE = 2.0


class Conversion(MayBlock):
    """This base has nothing to convert, as in a database, whose migrations do that."""

    def __init__(self) -> None:
        self._done: set[Scope | None] = set()

    def batches(self, scope: Scope | None) -> Iterator[None]:
        """Convert what is left of the store's records, and of this channel's.

        It yields after each batch. It can be stopped at any point, and can run beside itself.
        """
        return iter(())

    def complete(self, scope: Scope | None = None, patience: float | None = None) -> None:
        """Call this before a channel's records are used. It raises if that would take long."""
        if scope in self._done:
            return
        deadline = monotonic() + (patience or PATIENCE)
        for _ in self.batches(scope):
            if monotonic() > deadline:
                raise StoreUnavailable(
                    "The store's records have yet to be converted for this release. "
                    "Run `python manage.py migrate`."
                )
        self._done.add(scope)
