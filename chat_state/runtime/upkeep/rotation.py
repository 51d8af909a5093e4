"""Brings all of a store's content to the newest key."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import NamedTuple

from chat_state.exceptions import MissingKey, StoreUnavailable
from chat_state.log import logger
from chat_state.runtime.setup import all_setups
from chat_state.stores import StateStore
from chat_state.stores.chat import upkeep
from chat_state.stores.chat.files import FileStorage
from chat_state.stores.codec import with_newest_key
from chat_state.stores.identity import identity_of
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


def encrypt_files(stores: Collection[StateStore]) -> tuple[int, int]:
    """Encrypt the plain files in the site's storage. Count those that were, and those that failed.

    Encrypting a file leaves its plain bytes for a sweep to delete. If a channel has moved to a copy
    of its store, both stores name those bytes. So the store that it has left goes second, and
    passes over the files that have failed.
    """
    present = {setup.scope.id: identity_of(setup.store) for setup in all_setups()}
    failed = set[str]()

    def plain(status: str, *, in_left_store: bool) -> Iterator[tuple[FileStorage, StoredFile]]:
        for store in stores:
            files, own = store.storage.files, identity_of(store)
            for file in files.plain(status):
                has_left = present.get(file.conversation.scope, own) != own
                if has_left == in_left_store and file.path not in failed:
                    yield files, file

    @contextmanager
    def noting_failure(file: StoredFile) -> Iterator[None]:
        try:
            yield
        except StoreUnavailable:
            raise
        except Exception:  # Each Django storage has errors of its own.
            channel = file.conversation.channel
            logger.exception("File %s of channel %r could not be encrypted.", file.path, channel)
            failed.add(file.path)

    count = 0
    for files, file in plain("saved", in_left_store=False):
        with noting_failure(file):
            count += files.encrypt(file)
    for files, file in plain("saved", in_left_store=True):
        # Its bytes are missing if the present store has deleted the file.
        with noting_failure(file), suppress(FileNotFoundError):
            count += files.encrypt(file)
    for in_left_store in (False, True):
        for files, file in plain("deleting", in_left_store=in_left_store):
            with noting_failure(file):
                files.delete(file)
    return count, len(failed)
