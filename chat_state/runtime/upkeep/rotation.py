"""Brings all of a store's content to the newest key."""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import NamedTuple

from chat_state.exceptions import MissingKey, StoreUnavailable
from chat_state.log import logger
from chat_state.runtime.setup import all_setups
from chat_state.stores import StateStore
from chat_state.stores.chat import upkeep
from chat_state.stores.codec import with_newest_key
from chat_state.stores.outbox import Outbox
from chat_state.stores.records import Scope, StoredFile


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
    )
    return Rotated(sum(counts), unreadable)


def encrypt_files(stores: Iterable[StateStore]) -> tuple[int, int]:
    """Encrypt the plain files in the site's storage. Count those that were, and those that failed.

    A store and a copy of it name the same bytes. So no plain bytes are deleted before each store
    has its own encrypted ones, and the stores in use go first.
    """
    in_use, failures = [setup.store for setup in all_setups()], 0
    in_order = [each.storage.files for each in sorted(stores, key=lambda s: s not in in_use)]

    def attempt(work: Callable[[StoredFile], int], file: StoredFile) -> int:
        nonlocal failures
        try:
            return work(file)
        except StoreUnavailable:
            raise
        except Exception:  # Each Django storage has errors of its own.
            logger.exception("File %s could not be encrypted.", file.path)
            failures += 1
            return 0

    count = sum(attempt(own.encrypt, file) for own in in_order for file in own.plain("saved"))
    still_needed = {file.path for own in in_order if failures for file in own.plain("saved")}
    for own in in_order:
        for file in (each for each in own.plain("deleting") if each.path not in still_needed):
            attempt(own.delete, file)
    return count, failures
