"""Encrypts a store's values around its own methods, so that a custom store needs no code for it."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from chat_state.stores.codec import seal, unseal

Method = Callable[..., Any]


def _get(method: Method) -> Method:
    def get(self: Any, key: str, default: Any = None) -> Any:
        return unseal(method(self, key, default))

    return get


def _consume(method: Method) -> Method:
    def consume(self: Any, key: str, default: Any = None) -> Any:
        self.get(key)  # Without its key this raises, and the value stays.
        return unseal(method(self, key, default))

    return consume


def _set(method: Method) -> Method:
    def set_(self: Any, key: str, value: Any, ttl: Any = None) -> Any:
        result = method(self, key, sealed := seal(value), ttl)
        return value if result is sealed else result

    return set_


_WRAPPERS = {"get": _get, "consume": _consume, "set": _set, "set_if_absent": _set}


def seal_values(store_class: type, base: type) -> None:
    """Wrap those of its methods that it has not inherited wrapped, or from ``base``."""
    for name, wrap in _WRAPPERS.items():
        method = getattr(store_class, name)
        if method is not getattr(base, name) and not hasattr(method, "is_sealing"):
            wrapped: Any = wraps(method)(wrap(method))
            wrapped.is_sealing = True
            setattr(store_class, name, wrapped)
