"""Splits a turn's ``due_at`` in two, gives conversations a due time, and ties entries to turns."""

from typing import Any

from django.db import migrations, models
from django.db.models import F
from django.db.models.functions import Coalesce

from chat_state.fields import DigestField, MomentField


def split_due_times(apps: Any, schema_editor: Any) -> None:
    using = schema_editor.connection.alias
    waiting = apps.get_model("chat_state", "Turn").objects.using(using).exclude(status="running")
    waiting.update(ready_at=F("lease_until"))
    waiting.update(lease_until=None)
    heads = apps.get_model("chat_state", "Conversation").objects.using(using)
    heads.filter(unfinished__gt=0).update(due_at=0.0)


def join_due_times(apps: Any, schema_editor: Any) -> None:
    turns = apps.get_model("chat_state", "Turn").objects.using(schema_editor.connection.alias)
    turns.filter(status="waiting").update(lease_until=F("ready_at"))


class Migration(migrations.Migration):
    dependencies = [("chat_state", "0001_initial")]

    operations = [
        migrations.RenameModel("Receipt", "FinishedEvent"),
        migrations.RemoveIndex("turn", "chat_state_turn_due"),
        migrations.RenameField("turn", "due_at", "lease_until"),
        migrations.AddField("turn", "ready_at", MomentField(null=True)),
        migrations.AddField("turn", "first_started_at", MomentField(null=True)),
        migrations.AddField("conversation", "due_at", MomentField(null=True)),
        migrations.AddField("transcriptentry", "turn_id", DigestField(db_default="")),
        migrations.AddField("transcriptentry", "step_id", DigestField(db_default="")),
        migrations.RunPython(split_due_times, join_due_times, hints={"model_name": "turn"}),
        migrations.AddField(
            "turn",
            "due_at",
            models.GeneratedField(
                expression=Coalesce("lease_until", "ready_at"),
                output_field=MomentField(null=True),
                db_persist=True,
            ),
        ),
        migrations.AddIndex(
            "conversation", models.Index(fields=["scope", "due_at"], name="chat_state_conv_due")
        ),
        migrations.AddIndex(
            "turn",
            models.Index(fields=["conversation_ref", "due_at", "id"], name="chat_state_turn_due"),
        ),
        migrations.AddIndex(
            "turn", models.Index(fields=["scope", "status", "id"], name="chat_state_turn_status")
        ),
        migrations.AddIndex(
            "turn", models.Index(fields=["user_ref", "id"], name="chat_state_turn_user")
        ),
        migrations.AddIndex(
            "turn", models.Index(fields=["subject_ref", "id"], name="chat_state_turn_subject")
        ),
    ]
