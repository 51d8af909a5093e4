"""Has ``migrate`` convert what no migration can: Redis, custom stores, and encrypted content."""

from contextlib import suppress
from typing import Any

from django.db import OperationalError, connections
from django.db.migrations.executor import MigrationExecutor

from chat_state.exceptions import MissingKey, StoreUnavailable
from chat_state.internals import in_test_run
from chat_state.log import logger
from chat_state.runtime.setup import Setup, all_setups
from chat_state.runtime.upkeep.sweeps import state_retention_job


def convert_all(**kwargs: Any) -> None:
    """Convert every channel's old records.

    A store that is unavailable fails no migration. Its first use says what is left to do.
    """
    # A test run migrates its own database, and the stores of the settings may be real ones.
    for setup in [] if in_test_run() else all_setups():
        try:
            _convert(setup)
        except (StoreUnavailable, OperationalError) as error:
            logger.warning("The records of channel %r were not converted: %s", setup.name, error)


def _convert(setup: Setup) -> None:
    storage = setup.store.storage
    if storage.backend.using and not _is_migrated(storage.backend.using):
        return
    if not storage.conversion.complete_all([setup.scope]):
        logger.warning(
            "No key opens some records of channel %r. Run migrate again once their key is back.",
            setup.name,
        )
    _move_start_of_state_retention(setup)


def _move_start_of_state_retention(setup: Setup) -> None:
    """Move the start time of ``state_retention`` from format 3's value to a job's mark.

    If no key opens that value, the retention starts afresh.
    """
    store, key = setup.store, f"chat_state:state_retention:{setup.scope.id}"
    with suppress(MissingKey):
        if since := store.get(key):
            setup.storage.jobs.mark(state_retention_job(setup), seconds_ago=store.now() - since)
    store.delete(key)


def _is_migrated(using: str) -> bool:
    executor = MigrationExecutor(connections[using])
    return not executor.migration_plan(executor.loader.graph.leaf_nodes("chat_state"))
