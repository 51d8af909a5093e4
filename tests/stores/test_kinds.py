"""Walks the declarations: no kind of record escapes encryption, export, erasure or the sweeps."""

from typing import NamedTuple

import pytest
from django.apps import apps
from django.db import models

from chat_state.fields import AnyTextField, JSONTextField
from chat_state.runtime.upkeep.rotation import rotate
from chat_state.stores.backend import Get, Put
from chat_state.stores.base import SWEEP_NAMES
from chat_state.stores.ids import digest
from chat_state.stores.kinds import KINDS, USAGE
from chat_state.stores.records import Conversation
from chat_state.stores.schema import Index, Kind

# A store's own keys, and the outbox, are no records.
OTHER_MODELS = {
    "Lock",
    "CacheEntry",
    "Sequence",
    "SequenceItem",
    "OutboxItem",
    "Overview",
    "Inbox",
    "Feedback",
}
# Free text that is no content: names, ids, and lists of digests. docs/encryption.md lists these.
IN_THE_CLEAR = {
    *("channel", "key", "conversation", "owner", "tenant", "service", "name", "choice"),
    *(
        "decided_by",
        "user_id",
        "actor",
        "holders",
        "early_edits",
        "follow_ups",
        "merged",
        "backups",
        "path",
        "model",
        "assignee",
    ),
}
every_kind = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)


def gaps(kind, fields):
    """What a declaration has left out, given its model's fields."""
    free_text = {name for name, field in fields.items() if isinstance(field, models.TextField)}
    indexes, root = kind.indexes, kind.parent or kind
    checks = {
        "encryption": free_text - IN_THE_CLEAR <= {*kind.content},
        "export and erasure by user": "user_ref" not in fields or "user" in indexes,
        "erasure by conversation": "conversation_ref" not in fields or "conversation" in indexes,
        "any erasure": not kind.content
        or root.one_per_conversation
        or "conversation" in root.indexes,
        "sweeps": "expires_at" not in fields
        or ("expiry" in indexes and kind.swept_as in SWEEP_NAMES),
    }
    return [name for name, is_covered in checks.items() if not is_covered]


def model_of(kind):
    return apps.get_model("chat_state", kind.model)


def fields_of(kind):
    return {
        name: model_of(kind)._meta.get_field(kind.columns.get(name, name)) for name in kind.blank
    }


def test_every_model_is_declared():
    names = {model.__name__ for model in apps.get_app_config("chat_state").get_models()}
    assert names == {kind.model for kind in KINDS} | OTHER_MODELS


@every_kind
def test_a_declaration_covers_its_model(kind):
    meta, fields = model_of(kind)._meta, fields_of(kind)
    assert gaps(kind, fields) == []
    unstored = {field.attname for field in meta.fields} - {f.attname for f in fields.values()}
    assert unstored == {*kind.derived} | (set() if kind.parent else {"prefix"})
    assert {*kind.text} == {name for name, f in fields.items() if isinstance(f, AnyTextField)}
    in_sql = [tuple(each.fields) for each in (*meta.indexes, *meta.constraints)]
    in_sql += [(field.attname,) for field in meta.fields if field.db_index]
    for index in kind.indexes.values():
        order = () if index.order == "id" else (kind.column(index.order),)
        wanted = (
            *(name for name, *_ in kind.expires_if[:1] if not index.by),
            *map(kind.column, index.by),
            *order,
        )
        assert any(each[: len(wanted)] == wanted for each in in_sql), wanted


def test_a_careless_declaration_is_found_out():
    class Note(NamedTuple):
        conversation: Conversation
        id: str
        user_ref: str
        words: str
        expires_at: float

    kind = Kind("notes", Note, "Note", {"channel": Index(("scope",))})
    fields = dict.fromkeys(kind.blank, models.IntegerField()) | {"words": JSONTextField()}
    assert gaps(kind, fields) == [
        *("encryption", "export and erasure by user", "erasure by conversation", "sweeps")
    ]


@pytest.fixture
def put(store, make_channel):
    """Stores one record of a kind, and of its parent, for the user "u" in the conversation "c"."""
    conversation = make_channel().scope.conversation("c")

    def put(kind, **given):
        id_ = conversation.id if kind.one_per_conversation else digest(conversation.id, kind.name)
        row = kind.blank | kind.record._field_defaults | conversation._asdict() | {"id": id_}
        row |= {"conversation_ref": conversation.id, "conversation": "c", "version": "v"}
        row |= {"user_ref": conversation.in_scope.user_ref("u"), "user_id": "u", "status": "failed"}
        row |= {"expires_at": store.now() + 600, "number": int(id_[:12], 16)}
        row |= {"level": "user", "day": 0.0}
        row |= dict.fromkeys(kind.content, f'"secret of {store.key_prefix}"') | given
        if kind.parent:
            row[kind["parent"].by[0]] = put(kind.parent, **given)
        row = {name: row[name] for name in kind.blank}
        store.storage.backend.apply(Put(kind, kind.to_stored(id_, row)))
        assert exists(store, kind, id_) or "expires_at" in given
        return id_

    return put


def exists(store, kind, id_):
    return bool(store.storage.backend.find(Get(kind, [id_])))


def test_all_content_is_encrypted_and_rotated(store, put, raw, use_keys, new_key):
    use_keys(old := new_key())
    ids = {kind: put(kind) for kind in KINDS if kind.content}
    assert f"secret of {store.key_prefix}" not in raw()
    use_keys(new := new_key(), old)
    assert rotate(store) == (sum(len(kind.content) for kind in ids), 0)
    assert rotate(store) == (0, 0)
    use_keys(new)
    for kind, id_ in ids.items():
        [found] = store.storage.backend.find(Get(kind, [id_], kind.content))
        for name, stored in zip(kind.content, found, strict=False):
            assert kind.content_of(id_, name, stored) == f'"secret of {store.key_prefix}"'


def test_an_erased_conversation_leaves_no_record(store, make_channel, put):
    kinds = [kind for kind in KINDS if "scope" in (kind.parent or kind).blank]
    kinds.remove(USAGE)  # It holds only numbers, and knows no conversation.
    ids = {kind: put(kind) for kind in kinds}
    make_channel().erase_conversation("c")
    assert [kind.name for kind, id_ in ids.items() if exists(store, kind, id_)] == []


def test_a_users_records_are_exported_and_erased(store, make_channel, put):
    for kind in (each for each in KINDS if "user_ref" in (each.parent or each).blank):
        id_, channel = put(kind), make_channel()
        assert any(each for each in channel.export_user("u").values() if isinstance(each, list))
        channel.erase_user("u")
        assert not exists(store, kind, id_), kind.name


def test_expired_records_are_swept(store, put):
    kinds = [kind for kind in KINDS if "expires_at" in (kind.parent or kind).blank]
    ids = {kind: put(kind, expires_at=store.now() - 1) for kind in kinds}
    store.cleanup_expired()
    # The sweep of a failed turn goes through its conversation's head, and so makes one.
    left = {kind.name for kind, id_ in ids.items() if exists(store, kind, id_)}
    assert left <= {"head"}
