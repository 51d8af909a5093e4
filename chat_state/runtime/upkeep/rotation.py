"""Brings all of a store's content to the newest key."""

from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

from chat_state.exceptions import MissingKey
from chat_state.runtime.setup import all_setups
from chat_state.stores import StateStore
from chat_state.stores.chat import upkeep
from chat_state.stores.codec import with_newest_key
from chat_state.stores.outbox import Outbox
from chat_state.stores.records import Scope


class Rotated(NamedTuple):
    rewritten: int
    unreadable: int
    """The pieces of content that no key opens. They stay as they are."""


def rotate(store: StateStore, removed: Iterable[str] = ()) -> Rotated:
    """Encrypt all of the store's content with the newest key, and count what was rewritten.

    ``removed`` names the channels that are gone, whose old records may be listed nowhere.
    """
    storage, unreadable = store.storage, 0
    scopes = [setup.scope for setup in all_setups() if setup.store is store]
    scopes += (Scope.of(store.key_prefix, name) for name in removed)
    storage.conversion.complete_all(scopes)

    def change(stored: str, label: str) -> str:
        nonlocal unreadable
        try:
            return with_newest_key(stored, label)
        except MissingKey:
            unreadable += 1
            return stored

    counts = chain(
        # The outbox goes first, since an item that is applied meanwhile becomes a record.
        Outbox(store).rewrite(scopes, change),
        upkeep.rewrite(storage.backend, change),
        store.rewrite_values(change),
        storage.files.encrypt_plain(),
    )
    return Rotated(sum(counts), unreadable)
