"""Lists, queues and a channel's records, on nothing but a store's eleven methods."""

from collections.abc import Iterator

from chat_state.stores.chat.upkeep import Rewrite
from chat_state.stores.defaults.backend import JournalBackend
from chat_state.stores.defaults.journal import Journal
from chat_state.stores.defaults.old_formats import OldValues
from chat_state.stores.defaults.sealed_values import SealedValues
from chat_state.stores.defaults.sequences import Sequences
from chat_state.stores.primitives import Primitives
from chat_state.stores.storage import Storage


class Defaults:
    def __init__(self, store: Primitives, key_prefix: str) -> None:
        self.journal = journal = Journal(store)
        self.sequences, self.sealed_values = Sequences(journal), SealedValues(store, journal)
        old_values = OldValues(journal)
        self.storage = Storage(key_prefix, JournalBackend(journal), self.sequences, old_values.move)

    def rewrite_values(self, change: Rewrite) -> Iterator[int]:
        yield from self.sealed_values.rewrite(change)
        yield from self.sequences.rewrite(change)
