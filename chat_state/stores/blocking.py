"""Keeps the methods of a custom store, which may block, off the event loop."""

from chat_state.process.offload import move_methods_to_threads


class MayBlock:
    """The base of a store, and of each part of its storage."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        move_methods_to_threads(cls, _may_block)


def _may_block(module: str) -> bool:
    """Whether a module's methods need a thread: those of a custom store, or of the default storage.

    The default storage holds a lock across its calls to the store.
    """
    return not module.startswith("chat_state.") or module.startswith("chat_state.stores.defaults.")
