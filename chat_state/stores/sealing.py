"""Encrypts a store's values around its own methods, so that a custom store needs no code for it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Any

from chat_state.stores.arguments import check_key, optional_seconds
from chat_state.stores.codec import seal, unseal
from chat_state.stores.defaults.journal import is_journal_key
from chat_state.stores.defaults.sealed_values import AS_STORED

Method = Callable[..., Any]


def _get(method: Method) -> Method:
    def get(self: Any, key: str, default: Any = None) -> Any:
        found = method(self, key, default)
        return found if default is AS_STORED else unseal(found, f"value:{key}")

    return get


def _consume(method: Method) -> Method:
    def consume(self: Any, key: str, default: Any = None) -> Any:
        self.get(key)  # Raises if no encryption key opens the value, which then stays stored.
        return unseal(_delete(method)(self, key, default), f"value:{key}")

    return consume


def _set(method: Method) -> Method:
    def set_(self: Any, key: str, value: Any, ttl: Any = None) -> Any:
        if (sealed := seal(value, f"value:{key}")) is value:
            return method(self, key, value, ttl)
        noting: AbstractContextManager[None] = nullcontext()
        if self._lists_sealed_values():
            values = self._defaults.sealed_values
            noting = values.changing(check_key(key), sealed, optional_seconds(ttl))
        with noting:
            result = method(self, key, sealed, ttl)
        return value if result is sealed else result

    return set_


def _delete(method: Method) -> Method:
    def delete(self: Any, key: str, *default: Any) -> Any:
        if not self._lists_sealed_values() or is_journal_key(key):
            return method(self, key, *default)
        with self._defaults.sealed_values.changing(check_key(key)):
            return method(self, key, *default)

    return delete


_WRAPPERS: dict[str, Callable[[Method], Method]] = {
    "get": _get,
    "consume": _consume,
    "set": _set,
    "set_if_absent": _set,
    "delete": _delete,
}


def seal_values(store_class: type, base: type) -> None:
    """Add encryption to a class's value methods, unless wrapped already or those of ``base``."""
    for name, wrap in _WRAPPERS.items():
        method = getattr(store_class, name)
        if method is not getattr(base, name) and not hasattr(method, "is_sealing"):
            wrapped: Any = wraps(method)(wrap(method))
            wrapped.is_sealing = True
            setattr(store_class, name, wrapped)
