"""What stored data, and workers of two releases side by side, depend on."""

import json

import pytest
from django.db import migrations
from django.db.migrations.loader import MigrationLoader

from chat_state.runtime import events
from chat_state.runtime.events.message import MessagePayload
from chat_state.runtime.events.terms import Terms
from chat_state.stores.ids import digest
from chat_state.stores.packing import pack, unpack
from chat_state.stores.records import Entry, Head, Scope, StoredAction, Turn
from chat_state.stores.tokens import action_id
from tests.support.events import mention

SCOPE = Scope.of("chat_state", "bot")
CONVERSATION = SCOPE.conversation("c")
RECORDS = [
    Head("v", 1, 1, 0, 2.5, due_at=1.5),
    Turn(CONVERSATION, "id", "waiting", position=3),
    StoredAction(CONVERSATION, "id", "refund", "{}", "ref"),
    Entry(CONVERSATION, "u", "ref", "user", "web", "hi"),
]


def test_ids_are_made_as_they_were():
    assert digest("chat_state", "k") == "19a56e5fd59d2cef3437d2ab970b3851716dfee6"
    assert CONVERSATION.id == "e4cd8ae69d262f6e7cce6f663e40aa1cffd7411c"
    assert SCOPE.user_ref("web:U1") == "de84f0aebd07a11cd0a0027fc1cce8bb270d7863"
    assert action_id("chat_state", "cs_" + "a" * 21) == "f6f6c6936e244a858eed511ec51148dcd39a044e"


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: type(record).__name__)
def test_a_record_is_read_by_name_whatever_it_lacks_or_adds(record):
    stored = json.loads(json.dumps(pack(record)))
    assert len(stored) < len(record)
    assert unpack(type(record), dict(reversed(stored.items()))) == record
    newer = unpack(type(record), stored | {"colour": "red"})
    # Entries are the one kind that is never read and written back.
    assert pack(newer) == stored | ({} if isinstance(record, Entry) else {"colour": "red"})


def test_events_and_terms_take_fields_of_a_newer_release():
    payload, terms = (
        MessagePayload(event=mention(), user_id="u"),
        Terms(1, {"digest": "yes"}, ["U1"], "web"),
    )
    stored = json.loads(payload.pack())
    stored["colour"] = stored["event"]["colour"] = "red"
    assert events.unpack(json.dumps(stored)) == payload
    newer = json.dumps(json.loads(terms.pack()) | {"colour": "red"})
    assert Terms.unpack(newer).pack() == terms.pack()


def test_a_worker_that_knows_no_new_column_can_still_insert():
    added = [
        operation.field
        for (app, _), migration in MigrationLoader(None).disk_migrations.items()
        for operation in migration.operations
        if app == "chat_state" and isinstance(operation, migrations.AddField)
    ]
    assert added
    assert [f for f in added if not (f.null or f.generated or f.has_db_default())] == []
