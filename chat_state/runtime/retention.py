"""What a channel's current options remove, beyond what a store expires by itself."""

from collections.abc import Iterator

from chat_state.runtime.setup import Setup
from chat_state.stores.records import Conversation


def note_activity(setup: Setup, conversation: Conversation) -> None:
    """Start its ``state_retention`` afresh. A channel that has none pays nothing."""
    if setup.rules.state_retention:
        setup.store.storage.threads.touch(conversation)


def old_entries(setup: Setup, batch_size: int, dry_run: bool) -> Iterator[int]:
    """Remove the entries that a shortened retention has overtaken."""
    if max_age := setup.rules.retention:
        yield from setup.store.storage.transcripts.sweep_older(
            setup.scope, max_age, batch_size, dry_run
        )


def idle_conversations(setup: Setup, batch_size: int, dry_run: bool) -> Iterator[int]:
    """Remove the state and subscription of those with no turn for ``state_retention``."""
    store, limit = setup.store, setup.rules.state_retention
    # Turns are noted only while the option is on, so nothing is known to be idle for longer.
    since = f"chat_state:state_retention:{setup.scope.id}"
    if not dry_run:
        store.set_if_absent(since, store.now()) if limit else store.delete(since)
    if limit and store.get(since, store.now()) <= store.now() - limit:
        threads = store.storage.threads
        for key in set(threads.conversations(setup.scope, limit)):
            yield dry_run or any(threads.erase_conversation(setup.scope.conversation(key), limit))
