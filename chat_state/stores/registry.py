"""The ``CHAT_STATE`` setting."""

import threading
from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.dispatch import receiver
from django.utils.module_loading import import_string

from chat_state.stores.base import StateStore

_DEFAULT = {"default": {"BACKEND": "chat_state.stores.DatabaseStore"}}
_stores: dict[str, StateStore] = {}
_creating = threading.RLock()


def configured() -> dict[str, Any]:
    """The setting, with the default store where it names none."""
    setting = getattr(settings, "CHAT_STATE", {})
    if not isinstance(setting, dict):
        raise ImproperlyConfigured("CHAT_STATE must be a dict from aliases to stores.")
    return _DEFAULT | setting


def get_store(alias: str = "default") -> StateStore:
    """The store with this alias. One instance serves all threads."""
    if alias not in _stores:
        with _creating:
            if alias not in _stores:
                _stores[alias] = _create(alias)
    return _stores[alias]


def _create(alias: str) -> StateStore:
    entries = configured()
    if alias not in entries:
        raise ImproperlyConfigured(
            f"CHAT_STATE has no store {alias!r}. It has: {', '.join(map(repr, entries))}."
        )
    entry, where = entries[alias], f"CHAT_STATE[{alias!r}]"
    if not isinstance(entry, dict) or not isinstance(entry.get("BACKEND"), str):
        raise ImproperlyConfigured(f"{where} must be a dict with a dotted path as its BACKEND.")
    if unknown := entry.keys() - {"BACKEND", "OPTIONS"}:
        raise ImproperlyConfigured(f"{where} takes BACKEND and OPTIONS, not {sorted(unknown)}.")
    try:
        backend = import_string(entry["BACKEND"])
    except ImportError as error:
        raise ImproperlyConfigured(f"{where}['BACKEND'] cannot be imported: {error}") from error
    if not (isinstance(backend, type) and issubclass(backend, StateStore)):
        raise ImproperlyConfigured(f"{where}['BACKEND'] is not a subclass of StateStore.")
    try:
        return backend(**entry.get("OPTIONS", {}))
    except TypeError as error:
        raise ImproperlyConfigured(f"{where}['OPTIONS'] do not fit the store: {error}") from error


@receiver(setting_changed)
def _reset(setting: str, **kwargs: Any) -> None:
    if setting in {"CHAT_STATE", "CACHES"}:
        _stores.clear()
