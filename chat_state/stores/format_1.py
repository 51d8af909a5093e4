"""Format 1 had records as arrays, and steps as bare values. Only conversions read it."""

from typing import Any

from chat_state.stores.codec import decode, dump
from chat_state.stores.tokens import is_token

_FIELDS = {
    "head": "version last unfinished waiting expires_at",
    "turns": "conversation id status position due_at owner attempt deaths needs_operator is_click "
    "dedup_ttl user_ref subject_ref queued_at started_at failed_at expires_at error",
    "actions": "conversation id name terms user_ref created_at expires_at choice decided_by "
    "decider_ref decided_at",
    "transcripts": "conversation user_id user_ref role platform text created_at position",
}


def by_name(kind: str, values: list[Any]) -> dict[str, Any]:
    """Name the values of a format 1 array, which may stop short of the last fields."""
    fields = dict(zip(_FIELDS[kind].split(), values, strict=False))
    if kind == "turns":
        due = "lease_until" if fields["status"] == "running" else "ready_at"
        fields[due] = fields.pop("due_at")
        fields["kind"] = "click" if fields.pop("is_click") else "message"
    if kind == "head" and fields.get("unfinished"):
        fields["due_at"] = 0.0
    return fields


def converted_step(stored: str) -> str | None:
    """A format 1 step in the current form, or None if it needs no conversion.

    A rerun finds a step by its id, whatever its kind.
    """
    value = decode(stored)
    if isinstance(value, dict) and "step_kind" in value:
        return None
    step = {"step_kind": "result", "within": [], "result": value}
    if value and isinstance(value, list) and all(is_token(str(each)) for each in value):
        # It does not say which ``once`` it was in, so only a call with the same terms may take it.
        tokens = [[None, token] for token in value]
        step |= {"step_kind": "action", "within": [""], "tokens": tokens}
    return dump(step)
