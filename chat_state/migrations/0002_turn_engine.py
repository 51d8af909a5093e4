"""From format 1 to the columns that reruns, retries and timers need."""

from typing import Any

from django.db import migrations, models
from django.db.models import F
from django.db.models.functions import Coalesce

from chat_state.fields import DigestField, MomentField


def convert(apps: Any, schema_editor: Any) -> None:
    using = schema_editor.connection.alias
    turns = apps.get_model("chat_state", "Turn").objects.using(using)
    turns.filter(is_click=True).update(kind="click")
    waiting = turns.exclude(status="running")
    waiting.update(ready_at=F("lease_until"))
    waiting.update(lease_until=None)
    heads = apps.get_model("chat_state", "Conversation").objects.using(using)
    heads.filter(unfinished__gt=0).update(due_at=0.0)


def convert_back(apps: Any, schema_editor: Any) -> None:
    turns = apps.get_model("chat_state", "Turn").objects.using(schema_editor.connection.alias)
    turns.filter(status="waiting").update(lease_until=F("ready_at"))
    turns.filter(kind="click").update(is_click=True)


class Migration(migrations.Migration):
    dependencies = [("chat_state", "0001_initial")]

    operations = [
        migrations.RenameModel("Receipt", "FinishedEvent"),
        migrations.RemoveIndex("turn", "chat_state_turn_due"),
        migrations.RenameField("turn", "due_at", "lease_until"),
        migrations.AddField("turn", "ready_at", MomentField(null=True)),
        migrations.AddField("turn", "first_started_at", MomentField(null=True)),
        migrations.AddField("turn", "arrived_at", MomentField(null=True)),
        migrations.AddField("turn", "kind", models.CharField(max_length=16, db_default="message")),
        migrations.AddField("turn", "failures", models.IntegerField(db_default=0)),
        migrations.AddField("turn", "failure_reported", models.BooleanField(db_default=False)),
        migrations.AddField("turn", "follow_ups", models.TextField(db_default="")),
        migrations.AddField(
            "conversation", "trail", models.CharField(max_length=255, db_default="")
        ),
        migrations.AddField("turn", "merged", models.TextField(db_default="")),
        migrations.AddField("turn", "actor_ref", DigestField(db_default="")),
        migrations.AlterField(
            "turn",
            "status",
            models.CharField(
                "status",
                max_length=7,
                choices=[
                    ("waiting", "waiting"),
                    ("held", "waiting for a subscription"),
                    ("running", "running"),
                    ("failed", "failed"),
                    ("pending", "pending timer"),
                    ("merged", "merged into a later message"),
                ],
            ),
        ),
        migrations.AddField("conversation", "timers", models.IntegerField(db_default=0)),
        migrations.AddField("conversation", "timer_at", MomentField(null=True)),
        migrations.AddField("conversation", "woken_for", MomentField(null=True)),
        migrations.AddField("conversation", "due_at", MomentField(null=True)),
        migrations.AddField("transcriptentry", "turn_id", DigestField(db_default="")),
        migrations.AddField("transcriptentry", "step_id", DigestField(db_default="")),
        migrations.RunPython(convert, convert_back, hints={"model_name": "turn"}),
        # The default lets the column come back if this migration is reversed.
        migrations.AlterField("turn", "is_click", models.BooleanField(default=False)),
        migrations.RemoveField("turn", "is_click"),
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
