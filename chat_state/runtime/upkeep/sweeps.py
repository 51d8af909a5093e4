"""Sweeps: a store's own expiry, and on top of it each channel's current retention."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from chat_state import signals
from chat_state.exceptions import StoreUnavailable
from chat_state.runtime.setup import Setup, all_setups
from chat_state.runtime.upkeep import failed
from chat_state.stores import StateStore
from chat_state.stores.base import BATCH_SIZE, SWEEP_NAMES, Progress

T = TypeVar("T")

JOBS = {
    "sweep_actions": ("actions",),
    "sweep_transcripts": ("transcripts",),
    "cleanup_expired": SWEEP_NAMES,
}


def sweep(
    store: StateStore,
    job: str,
    *,
    batch_size: int = BATCH_SIZE,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> dict[str, int]:
    kinds = JOBS[job]
    counts = store.cleanup_expired(
        batch_size=batch_size, dry_run=dry_run, kinds=kinds, progress=progress
    )
    for kind, remove in (
        ("turns", _old_failures),
        ("transcripts", _old_entries),
        ("usage", _old_usage),
        ("conversations", _idle_conversations),
        ("conversations", _emptied_conversations),
    ):
        for setup in (each for each in all_setups() if kind in kinds and each.store is store):
            for removed in remove(setup, batch_size, dry_run):
                counts[kind] += removed
                if progress:
                    progress(kind, counts[kind])
    if not dry_run:
        for covered, its_kinds in JOBS.items():
            if set(its_kinds) <= set(kinds):
                store.storage.jobs.mark(covered)
        signals.sweep_finished.send_robust(type(store), store=store, counts=counts)
    return counts


def despite_outages(items: Iterable[T], work: Callable[[T], object]) -> None:
    """Call ``work`` for each item, even if a store is unavailable for some.

    The first outage is raised at the end.
    """
    outages = []
    for item in items:
        try:
            work(item)
        except StoreUnavailable as error:
            outages.append(error)
    if outages:
        raise outages[0]


def _old_failures(setup: Setup, batch_size: int, dry_run: bool) -> Iterator[int]:
    if max_age := setup.rules.failed_retention:
        yield from failed.sweep_older(setup, max_age, dry_run)


def _old_usage(setup: Setup, batch_size: int, dry_run: bool) -> Iterator[int]:
    if max_age := setup.rules.usage_retention:
        yield from setup.storage.usage.sweep_older(setup.scope, max_age, batch_size, dry_run)


def _old_entries(setup: Setup, batch_size: int, dry_run: bool) -> Iterator[int]:
    """Remove the entries that are older than the channel's retention, which may have shrunk."""
    if max_age := setup.rules.retention:
        storage, count = setup.storage, 0
        for removed in storage.transcripts.sweep_older(setup.scope, max_age, batch_size, dry_run):
            count += removed
            yield removed
        if not dry_run:
            storage.chats.forget_old_words(setup.scope.id, setup.store.now() - max_age)
        if count and not dry_run:
            yield from storage.sweep_after_entries()


def state_retention_job(setup: Setup) -> str:
    """The name of the job whose mark says since when the channel has had ``state_retention``."""
    return f"state_retention {setup.scope.id}"


def _idle_conversations(setup: Setup, batch_size: int, dry_run: bool) -> Iterator[int]:
    """Remove the state and subscription of conversations with no turn for ``state_retention``."""
    jobs, limit = setup.storage.jobs, setup.rules.state_retention
    # Turns are noted only while the option is on, so nothing is known to be idle for longer.
    since = jobs.last_runs(job := state_retention_job(setup)).get(job)
    if not dry_run and bool(limit) != bool(since):
        jobs.mark(job) if limit else jobs.forget(job)
    if limit and since and since <= setup.store.now() - limit:
        yield from setup.storage.threads.sweep_idle(setup.scope, limit, dry_run)


def _emptied_conversations(setup: Setup, batch_size: int, dry_run: bool) -> Iterator[int]:
    """Delete the owners of the conversations that are empty. They are not counted."""
    if setup.rules.keeps_transcripts or setup.rules.state_retention:
        yield from (0 for _ in setup.storage.owners.sweep(setup.scope, dry_run))
