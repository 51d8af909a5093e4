"""What stored data depends on. A change here needs a migration, for Redis too."""

import pytest

from chat_state.runtime.tokens import action_id
from chat_state.stores import records
from chat_state.stores.ids import digest

FIELDS = {
    records.Conversation: "id scope channel key",
    records.Head: "version last unfinished waiting expires_at",
    records.Turn: "conversation id status position due_at owner attempt deaths needs_operator "
    "is_click dedup_ttl user_ref subject_ref queued_at started_at failed_at expires_at "
    "error",
    records.StoredAction: "conversation id name terms user_ref created_at expires_at "
    "choice decided_by decider_ref decided_at",
    records.Entry: "conversation user_id user_ref role platform text created_at position",
}


@pytest.mark.parametrize("record", FIELDS)
def test_new_fields_come_last_and_have_defaults(record):
    stored = tuple(FIELDS[record].split())
    assert record._fields[: len(stored)] == stored
    assert set(record._fields[len(stored) :]) <= record._field_defaults.keys()


def test_ids_are_made_as_they_were():
    scope = records.Scope.of("chat_state", "bot")
    assert digest("chat_state", "k") == "19a56e5fd59d2cef3437d2ab970b3851716dfee6"
    assert scope.conversation("c").id == "e4cd8ae69d262f6e7cce6f663e40aa1cffd7411c"
    assert scope.user_ref("web:U1") == "de84f0aebd07a11cd0a0027fc1cce8bb270d7863"
    assert action_id("chat_state", "cs_" + "a" * 21) == "f6f6c6936e244a858eed511ec51148dcd39a044e"
