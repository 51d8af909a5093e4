"""The tables and columns of 0.4.0. ``stores/upgrade`` then moves what older ones had hidden."""

from typing import Any

from django.db import migrations, models
from django.db.models.functions import Cast

from chat_state.fields import AnyTextField, DigestField, JSONTextField, MomentField, new_id

_BATCH = 10_000


def fill_entry_ids(apps: Any, schema_editor: Any) -> None:
    """An old entry's id is its row's number."""
    model = apps.get_model("chat_state", "TranscriptEntry")
    entries = model.objects.using(schema_editor.connection.alias).order_by("pk")
    last = -1
    while batch := list(entries.filter(pk__gt=last).values_list("pk", flat=True)[:_BATCH]):
        own = entries.filter(pk__gt=last, pk__lte=(last := batch[-1]))
        own.update(entry_id=Cast("pk", models.CharField(max_length=40)))


def _id() -> tuple[str, Any]:
    return "id", DigestField(primary_key=True, serialize=False)


def _prefix() -> tuple[str, Any]:
    return "prefix", AnyTextField(verbose_name="key prefix")


def _parent(model: str, **options: Any) -> tuple[str, Any]:
    return model, models.ForeignKey(
        f"chat_state.{model}", models.DO_NOTHING, related_name="+", **options
    )


def _index(model: str, name: str, *fields: str) -> migrations.AddIndex:
    return migrations.AddIndex(model, models.Index(fields=fields, name=f"chat_state_{name}"))


class Migration(migrations.Migration):
    dependencies = [("chat_state", "0005_format_3")]

    operations = [
        migrations.AddField("turn", "blame", models.IntegerField(db_default=0)),
        migrations.AddField("turn", "blame_if_killed", models.IntegerField(db_default=0)),
        migrations.AddField("turn", "service", AnyTextField(db_default="")),
        migrations.AddField("turn", "backed_up_time", MomentField(null=True)),
        migrations.RemoveIndex("turn", "chat_state_turn_status"),
        _index("turn", "turn_state", "scope", "status", "queued_at"),
        _index("action", "action_scope", "scope", "id"),
        migrations.AddField("transcriptentry", "entry_id", DigestField(default=new_id)),
        migrations.AddField("transcriptentry", "message_ref", DigestField(db_default="")),
        migrations.AddField("transcriptentry", "summary_in", DigestField(db_default="")),
        migrations.RunPython(fill_entry_ids, hints={"model_name": "transcriptentry"}),
        _index("transcriptentry", "entry_id", "entry_id"),
        _index("transcriptentry", "entry_message", "message_ref", "id"),
        _index("transcriptentry", "entry_summary", "summary_in", "id"),
        migrations.DeleteModel("TranscriptHead"),
        migrations.CreateModel(
            "ReplyChunk",
            [_id(), _parent("turn"), ("value", JSONTextField())],
            options={"default_permissions": ()},
        ),
        migrations.CreateModel(
            "TenantPlaces",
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
            "AllowedActor",
            [
                _id(),
                _parent("action", db_constraint=False),
                ("actor_ref", DigestField(db_index=True)),
            ],
            options={"default_permissions": ()},
        ),
    ]
