"""Has ``migrate`` convert what no migration can: Redis, custom stores, and encrypted content."""

from typing import Any

from chat_state.exceptions import StoreUnavailable
from chat_state.internals import in_test_run
from chat_state.log import logger
from chat_state.runtime.setup import all_setups


def convert_all(**kwargs: Any) -> None:
    """A store that is away fails no migration. Its first use says what is left to do."""
    # A test run migrates its own database, and the stores of the settings may be real ones.
    for setup in [] if in_test_run() else all_setups():
        try:
            setup.store.storage.conversion.complete_all([setup.scope])
        except StoreUnavailable as error:
            logger.warning("The records of channel %r were not converted: %s", setup.name, error)
