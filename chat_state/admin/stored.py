"""From a model's row to what its record says."""

from typing import Any

from chat_state.runtime.events.terms import Terms
from chat_state.stores.codec import Unreadable, opened
from chat_state.stores.kinds import KINDS
from chat_state.stores.records import Conversation
from chat_state.stores.schema import CONVERSATION_FIELDS

_BY_MODEL = {kind.model: kind for kind in KINDS}


def content(row: Any, field: str) -> str:
    """One field of content, decrypted. If no key opens it, it is ``Unreadable``."""
    kind = _BY_MODEL[row._meta.object_name]
    id_ = getattr(row, kind.columns.get("id", "id"))
    return opened(getattr(row, field), kind.label(id_, field))


def conversation_of(row: Any) -> Conversation:
    return Conversation(*(getattr(row, name) for name in CONVERSATION_FIELDS))


def terms_of(action: Any) -> Terms | None:
    """None if they are damaged, or if no key opens them."""
    stored = content(action, "terms")
    return None if isinstance(stored, Unreadable) else Terms.unpack(stored)
