"""Helpers for a bot's tests, and ``StateStoreContract``, which needs pytest, for a store's."""

from importlib import import_module
from typing import TYPE_CHECKING

from chat_state.testing.replies import capture_replies
from chat_state.testing.time_travel import aadvance, advance

if TYPE_CHECKING:
    from chat_state.testing.contract import StateStoreContract

__all__ = ["StateStoreContract", "aadvance", "advance", "capture_replies"]

_SUITES = ("channels", "locks", "races", "sequences", "values")


def __getattr__(name: str) -> object:
    if name != "StateStoreContract":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import_module("pytest").register_assert_rewrite(*(f"{__name__}.{suite}" for suite in _SUITES))
    globals()[name] = import_module(f"{__name__}.contract").StateStoreContract
    return globals()[name]
