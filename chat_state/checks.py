"""System checks. Each store adds its own through ``StateStore.check``."""

from typing import Any

from django.conf import settings
from django.core.checks import CheckMessage, Error, Warning
from django.core.exceptions import ImproperlyConfigured

from chat_state.exceptions import InvalidValue
from chat_state.process.threads import SIZED_POOLS
from chat_state.runtime import registry
from chat_state.runtime.setup import all_stores
from chat_state.stores import encryption
from chat_state.stores.arguments import check_count, seconds


def check_settings(**kwargs: Any) -> list[CheckMessage]:
    threads = getattr(settings, "CHAT_STATE_THREADS", {})
    try:
        if not isinstance(threads, dict) or threads.keys() - SIZED_POOLS:
            raise InvalidValue(f"CHAT_STATE_THREADS must be a dict with keys among {SIZED_POOLS}.")
        for name, size in threads.items():
            check_count(size, f"CHAT_STATE_THREADS[{name!r}]")
        for limit in ("CONNECTIONS", "STREAMS", "TURNS"):
            check_count(getattr(settings, f"CHAT_STATE_MAX_{limit}", 1), f"CHAT_STATE_MAX_{limit}")
        grace = getattr(settings, "CHAT_STATE_SHUTDOWN_GRACE", 0)
        seconds(grace, "CHAT_STATE_SHUTDOWN_GRACE", allow_zero=True)
        if not isinstance(getattr(settings, "CHAT_STATE_AUTO_RESUME", True), bool):
            raise InvalidValue("CHAT_STATE_AUTO_RESUME must be True or False.")
        encryption.keys()
    except (InvalidValue, ImproperlyConfigured) as error:
        return [Error(str(error), id="chat_state.E009")]
    return []


def check_stores(**kwargs: Any) -> list[CheckMessage]:
    try:
        stores = all_stores().values()
    except ImproperlyConfigured as error:
        return [Error(str(error), id="chat_state.E001")]
    return [message for store in stores for message in store.check(deploy=False)]


def check_stores_for_deploy(**kwargs: Any) -> list[CheckMessage]:
    try:
        stores = all_stores()
    except ImproperlyConfigured:
        return []  # check_stores reports it.
    found = [message for store in stores.values() for message in store.check(deploy=True)]
    hint = "Use DatabaseStore or RedisStore."
    found += [
        Warning(
            f"The store {name!r} is a {type(store).__name__}: each process has its own, "
            "and a restart empties it.",
            hint,
            id="chat_state.W001",
        )
        for name, store in stores.items()
        if not store.durable
    ]
    return found + [
        Error(
            f"Channel {name!r} has delivery={channel.delivery!r} on a "
            f"{type(channel.store).__name__}, whose turns no worker can see.",
            hint,
            id="chat_state.E006",
        )
        for name, channel in registry.channels.items()
        if channel.setup.delivery.needs_shared_store and not channel.store.durable
    ]
