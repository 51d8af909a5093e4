"""Records as JSON objects, for the stores that have no columns."""

from collections.abc import Collection
from typing import Any, TypeVar

from chat_state.stores.records import Conversation, Entry, Head, StoredAction, Turn

Record = Head | Turn | StoredAction | Entry
RecordT = TypeVar("RecordT", Head, Turn, StoredAction, Entry)
_DEFAULTS: dict[type, list[object]] = {
    kind: [kind._field_defaults.get(name, ...) for name in kind._fields]
    for kind in (Head, Turn, StoredAction, Entry)
}


def pack(record: Record, *, without: tuple[str, ...] = ()) -> dict[str, Any]:
    """Its fields by name, but for those that have their defaults."""
    fields: dict[str, Any] = {
        name: value
        for name, value, default in zip(
            record._fields, record, _DEFAULTS[type(record)], strict=True
        )
        if value != default
    }
    for name in without:
        fields.pop(name, None)
    if "conversation" in fields:
        fields["conversation"] = list(fields["conversation"])
    return {**fields.pop("unknown", {}), **fields}


def unpack(kind: type[RecordT], stored: dict[str, Any], **beside: Any) -> RecordT:
    """``beside`` has the fields that the store keeps outside the object."""
    named = stored | beside
    if "conversation" in named:
        named["conversation"] = Conversation(*named["conversation"])
    unknown = {name: named.pop(name) for name in named.keys() - kind._fields}
    if unknown and "unknown" in kind._fields:
        named["unknown"] = unknown
    return kind(**named)


def known_fields(names: Collection[str], stored: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in stored.items() if name in names}
