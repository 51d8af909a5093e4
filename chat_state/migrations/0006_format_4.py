"""The tables and columns of 0.4.0. ``stores/upgrade`` then moves what older ones had hidden."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from django.db import DatabaseError, migrations, models
from django.db.models.functions import Cast

from chat_state.exceptions import MissingKey
from chat_state.fields import AnyTextField, DigestField, JSONTextField, MomentField, new_id
from chat_state.stores import damage
from chat_state.stores.codec import from_stored
from chat_state.stores.records import Scope

_BATCH = 10_000
# MySQL's errors for a table, a column, an index or a foreign key that is there, or is gone.
_MADE_ALREADY = {1050, 1051, 1060, 1061, 1091, 1826}
_CANNOT_CREATE = 1005  # MariaDB's for a foreign key that is there has 121 in its text.


def fill_entry_ids(apps: Any, schema_editor: Any) -> None:
    """An old entry's id is its row's number."""
    model = apps.get_model("chat_state", "TranscriptEntry")
    entries = model.objects.using(schema_editor.connection.alias).order_by("pk")
    last = -1
    while batch := list(entries.filter(pk__gt=last).values_list("pk", flat=True)[:_BATCH]):
        own = entries.filter(pk__gt=last, pk__lte=(last := batch[-1]), entry_id="")
        own.update(entry_id=Cast("pk", models.CharField(max_length=40)))


def fill_outbox_refs(apps: Any, schema_editor: Any) -> None:
    """An item that cannot be read keeps blank refs. It is applied once its key is back."""
    items = apps.get_model("chat_state", "OutboxItem").objects.using(schema_editor.connection.alias)
    for number, scope_id, stored in items.values_list("pk", "scope", "value").iterator():
        with suppress(MissingKey, *damage.ERRORS):
            item, scope = json.loads(from_stored(stored, "")), Scope(scope_id, "")
            if "timer" not in item:
                payload = json.loads(item["payload"])
                item = payload["event"] | {"user_id": payload["user_id"]}
            items.filter(pk=number).update(
                conversation_ref=scope.conversation(item["conversation"]).id,
                user_ref=scope.user_ref(item["user_id"]),
            )


def _unless_made(execute: Callable[..., None], *statement: Any, **options: Any) -> None:
    try:
        execute(*statement, **options)
    except DatabaseError as error:
        is_key_made = error.args[0] == _CANNOT_CREATE and "errno: 121" in error.args[1]
        if not (is_key_made or error.args[0] in _MADE_ALREADY):
            raise


def _id() -> tuple[str, Any]:
    return "id", DigestField(primary_key=True, serialize=False)


def _prefix() -> tuple[str, Any]:
    return "prefix", AnyTextField(verbose_name="key prefix")


def _blank_text(name: str) -> AnyTextField:
    return AnyTextField(db_default="", verbose_name=name)


def _parent(model: str, **options: Any) -> tuple[str, Any]:
    return model, models.ForeignKey(
        f"chat_state.{model}", models.DO_NOTHING, related_name="+", **options
    )


def _index(model: str, name: str, *fields: str) -> migrations.AddIndex:
    return migrations.AddIndex(model, models.Index(fields=fields, name=f"chat_state_{name}"))


def _page(name: str, model: str, **options: Any) -> migrations.CreateModel:
    names = dict.fromkeys(("verbose_name", "verbose_name_plural"), name.lower())
    options |= {"proxy": True, "default_permissions": ("view",), **names}
    return migrations.CreateModel(name, [], options, bases=(f"chat_state.{model}",))


class Migration(migrations.Migration):
    dependencies = [("chat_state", "0005_format_3")]

    def apply(self, project_state: Any, schema_editor: Any, collect_sql: bool = False) -> Any:
        """MySQL commits each change by itself, so a run that was killed has left some made."""
        if schema_editor.connection.vendor == "mysql":
            schema_editor.execute = partial(_unless_made, schema_editor.execute)
        return super().apply(project_state, schema_editor, collect_sql)

    operations = [
        migrations.AddField("turn", "blame", models.IntegerField(db_default=0)),
        migrations.AddField("turn", "blame_if_killed", models.IntegerField(db_default=0)),
        migrations.AddField("turn", "service", AnyTextField(db_default="")),
        migrations.AddField("turn", "backed_up_time", MomentField(null=True)),
        migrations.RemoveIndex("turn", "chat_state_turn_status"),
        _index("turn", "turn_state", "scope", "status", "queued_at"),
        _index("action", "action_scope", "scope", "id"),
        migrations.AddField("transcriptentry", "entry_id", DigestField(default="")),
        migrations.AddField("transcriptentry", "message_ref", DigestField(db_default="")),
        migrations.AddField("transcriptentry", "summary_in", DigestField(db_default="")),
        migrations.AddField(
            "transcriptentry", "score", models.SmallIntegerField(null=True, verbose_name="score")
        ),
        migrations.AddField("transcriptentry", "comment", _blank_text("comment")),
        migrations.RunPython(fill_entry_ids, hints={"model_name": "transcriptentry"}),
        migrations.AlterField("transcriptentry", "entry_id", DigestField(default=new_id)),
        _index("transcriptentry", "entry_id", "entry_id"),
        _index("transcriptentry", "entry_message", "message_ref", "id"),
        _index("transcriptentry", "entry_summary", "summary_in", "id"),
        migrations.AddField("outboxitem", "conversation_ref", DigestField(db_default="")),
        migrations.AddField("outboxitem", "user_ref", DigestField(db_default="")),
        migrations.RunPython(fill_outbox_refs, hints={"model_name": "outboxitem"}),
        migrations.DeleteModel("TranscriptHead"),
        migrations.CreateModel(
            "ReplyChunk",
            [_id(), _parent("turn"), ("value", JSONTextField())],
            options={"default_permissions": ()},
        ),
        migrations.CreateModel(
            "TenantSlots",
            [
                *(_id(), _prefix()),
                ("version", DigestField()),
                ("holders", JSONTextField()),
                ("expires_at", MomentField(db_index=True)),
            ],
            options={"abstract": False, "default_permissions": ()},
        ),
        migrations.CreateModel(
            "ConversationOwner",
            [
                *(_id(), _prefix()),
                ("scope", DigestField()),
                ("channel", AnyTextField(verbose_name="channel")),
                ("conversation", AnyTextField(verbose_name="conversation")),
                ("conversation_ref", DigestField()),
                ("user_ref", DigestField(db_index=True)),
            ],
            options={"abstract": False, "default_permissions": ()},
        ),
        _index("conversationowner", "owner_scope", "scope", "id"),
        _index("conversationowner", "owner_conv", "conversation_ref"),
        migrations.CreateModel(
            "Chat",
            [
                *(_id(), _prefix()),
                ("scope", DigestField()),
                ("channel", AnyTextField(verbose_name="channel")),
                ("key", AnyTextField(verbose_name="conversation")),
                ("web_ref", DigestField()),
                ("user_id", _blank_text("user")),
                ("user_ref", DigestField(db_default="")),
                ("tenant", _blank_text("tenant")),
                ("title", _blank_text("title")),
                ("created_at", MomentField(verbose_name="created")),
                ("updated_at", MomentField(verbose_name="updated")),
                ("staff_since", MomentField(null=True)),
                *((name, AnyTextField(db_default="")) for name in ("staff_reason", "assignee")),
            ],
            options={"abstract": False, "default_permissions": ()},
        ),
        _index("chat", "chat_latest", "scope", "updated_at", "id"),
        _index("chat", "chat_user", "user_ref", "updated_at", "id"),
        _index("chat", "chat_web", "web_ref", "updated_at", "id"),
        _index("chat", "chat_staff", "scope", "staff_since", "id"),
        migrations.AddField("conversation", "staff_ref", DigestField(db_default="")),
        migrations.AddField("action", "staff_since", MomentField(null=True)),
        migrations.AddField("action", "summary_in", DigestField(db_default="")),
        _index("action", "action_summary", "summary_in", "id"),
        _index("action", "action_staff", "scope", "staff_since", "id"),
        migrations.AddField("transcriptentry", "rated_at", MomentField(null=True)),
        _index("transcriptentry", "entry_rated", "scope", "rated_at"),
        _page("Feedback", "transcriptentry"),
        _page(
            "Inbox",
            "chat",
            permissions=(
                ("take_over_chat", "Can take a chat over"),
                ("hand_back_chat", "Can hand a chat back"),
                ("reply_to_chat", "Can reply in a chat"),
                ("decide_approval", "Can decide an approval"),
            ),
        ),
        migrations.CreateModel(
            "File",
            [
                *(_id(), _prefix()),
                ("scope", DigestField()),
                ("channel", AnyTextField(verbose_name="channel")),
                ("conversation", AnyTextField(verbose_name="conversation")),
                ("conversation_ref", DigestField()),
                ("actor_ref", DigestField()),
                *((name, AnyTextField()) for name in ("name", "media_type", "path", "secret")),
                ("size", models.IntegerField()),
                ("status", models.CharField(max_length=8)),
                ("turn_id", DigestField()),
                ("message_ref", DigestField()),
                ("created_at", MomentField()),
                ("kept_until", MomentField(db_index=True)),
            ],
            options={"abstract": False, "default_permissions": ()},
        ),
        _index("file", "file_conversation", "conversation_ref", "id"),
        _index("file", "file_actor", "actor_ref", "created_at", "id"),
        migrations.CreateModel(
            "FilePiece",
            [_id(), _parent("file"), ("value", JSONTextField())],
            options={"default_permissions": ()},
        ),
        migrations.AddField(
            "transcriptentry", "is_given_up", models.BooleanField(db_default=False)
        ),
        migrations.AddField("turn", "has_acted", models.BooleanField(db_default=False)),
        migrations.CreateModel(
            "Usage",
            [
                *(_id(), _prefix()),
                *((name, DigestField()) for name in ("scope", "tenant_ref", "user_ref")),
                ("level", models.CharField(max_length=7)),
                ("day", MomentField()),
                *((name, AnyTextField()) for name in ("model", "tenant", "user_id")),
                *(
                    (name, models.BigIntegerField())
                    for name in ("requests", "estimated", "unpriced")
                ),
                *(
                    (f"{of}_tokens", models.BigIntegerField())
                    for of in ("input", "cached", "output")
                ),
                ("nanodollars", models.BigIntegerField()),
                ("expires_at", MomentField(null=True, db_index=True)),
            ],
            options={
                "verbose_name": "usage",
                "verbose_name_plural": "usage",
                "default_permissions": ("view",),
            },
        ),
        _index("usage", "usage_level", "scope", "level", "day", "id"),
        _index("usage", "usage_tenant", "tenant_ref", "level", "day", "id"),
        _index("usage", "usage_user", "user_ref", "day", "id"),
        migrations.CreateModel(
            "AllowedActor",
            [
                _id(),
                _parent("action", db_constraint=False),
                ("actor_ref", DigestField(db_index=True)),
            ],
            options={"default_permissions": ()},
        ),
    ]
