"""A record that cannot be read is logged and passed over, so that it stops nothing else."""

from collections.abc import Iterator
from contextlib import contextmanager

from chat_state.log import logger

ERRORS = (ValueError, TypeError, LookupError, AttributeError)
"""What reading damaged data raises."""


@contextmanager
def passing_over(what: str) -> Iterator[None]:
    """End the block quietly if it meets damaged data. ``what`` must quote none of that data."""
    try:
        yield
    except ERRORS as error:
        report(f"{what} is damaged ({type(error).__name__})")


def report(finding: str) -> None:
    logger.error("%s, and was passed over.", finding)
