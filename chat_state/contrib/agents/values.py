"""Keeps what a user's function has returned, with its type, for a replay."""

import sys
from contextlib import suppress
from functools import reduce
from typing import Any

from django.core import serializers
from django.db.models import Model

from chat_state.stores.codec import decode, encode
from chat_state.stores.typed import Typed


def keep_value(value: object) -> dict[str, Any]:
    """Return JSON from which ``restore_value`` makes an equal value, or {} if there is none."""
    kind = type(value)
    with suppress(Exception):  # The type's own code can raise anything.
        if isinstance(value, Model):
            fields = [field.name for field in value._meta.concrete_fields]
            return {"row": serializers.serialize("json", [value], fields=fields)}
        if kind.__module__ != "builtins":
            return {"type": _name(kind), "json": Typed(kind, "It").dump(value)}
        if repr(decode(text := encode(value))) == repr(value):
            return {"json": text}
    return {}


def restore_value(kept: dict[str, Any], hint: object = None) -> Any:
    """Rebuild a value from what ``keep_value`` returned, or raise ``LookupError``.

    No module is imported: the value's type must be that of ``hint``, or be in a loaded module.
    """
    try:
        if "row" in kept:
            return next(iter(serializers.deserialize("json", kept["row"]))).object
        if "type" not in kept:
            return decode(kept["json"])
        module, path = kept["type"].split(":")
        is_hinted = kept["type"] == _name(type(hint))
        kind = type(hint) if is_hinted else reduce(getattr, path.split("."), sys.modules[module])
        return Typed(kind, "It").load(kept["json"])
    except Exception as error:
        raise LookupError from error


def _name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"
