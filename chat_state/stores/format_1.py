"""Reads the records of format 1, which were arrays, with their fields in these orders."""

from typing import Any

from chat_state.stores.records import Entry, Head, StoredAction, Turn

_FIELDS: dict[type, str] = {
    Head: "version last unfinished waiting expires_at",
    Turn: "conversation id status position due_at owner attempt deaths needs_operator is_click "
    "dedup_ttl user_ref subject_ref queued_at started_at failed_at expires_at error",
    StoredAction: "conversation id name terms user_ref created_at expires_at choice decided_by "
    "decider_ref decided_at",
    Entry: "conversation user_id user_ref role platform text created_at position",
}


def by_name(kind: type, values: list[Any]) -> dict[str, Any]:
    """The array as today's fields. It may stop short of the last ones."""
    fields = dict(zip(_FIELDS[kind].split(), values, strict=False))
    if kind is Turn:
        fields["lease_until" if fields["status"] == "running" else "ready_at"] = fields.pop(
            "due_at"
        )
        fields["kind"] = "click" if fields.pop("is_click") else "message"
    if kind is Head and fields.get("unfinished"):
        fields["due_at"] = 0.0
    return fields
