"""The columns of 0.3.0. The steps that 0.1.0 left in its turns get today's form."""

from typing import Any

from django.db import migrations, models

from chat_state.fields import AnyTextField, DigestField, JSONTextField, MomentField
from chat_state.stores import damage
from chat_state.stores.format_1 import converted_step


def convert_steps(apps: Any, schema_editor: Any) -> None:
    steps = apps.get_model("chat_state", "TurnStep").objects.using(schema_editor.connection.alias)
    bare = steps.exclude(value__startswith='{"step_kind":')
    for id_ in list(bare.values_list("pk", flat=True)):
        with damage.passing_over("A step of format 1"):
            for value in steps.filter(pk=id_).values_list("value", flat=True):
                steps.filter(pk=id_).update(value=converted_step(value) or value)


class Migration(migrations.Migration):
    dependencies = [("chat_state", "0004_operations")]

    operations = [
        migrations.AddField("turn", "releases", models.IntegerField(db_default=0)),
        migrations.AddField("turn", "backups", models.TextField(db_default="")),
        migrations.AddField("turn", "first_id", DigestField(db_default="")),
        migrations.AddField("turn", "has_own_step", models.BooleanField(db_default=False)),
        migrations.AddField("turn", "fresh_from", models.IntegerField(db_default=0)),
        migrations.AddField("turn", "set_by", DigestField(db_default="")),
        migrations.AddField("turn", "tenant", AnyTextField(db_default="", verbose_name="tenant")),
        migrations.AddField("turn", "line", DigestField(db_default="")),
        migrations.AddField("turn", "parked_from", MomentField(null=True)),
        migrations.AddField("turn", "outage_since", MomentField(null=True)),
        migrations.AddField("turn", "outage_tries", models.IntegerField(db_default=0)),
        migrations.AddIndex(
            "turn", models.Index(fields=["line", "arrival"], name="chat_state_turn_line")
        ),
        migrations.AddField("conversation", "tenant_ref", DigestField(db_default="")),
        migrations.AddField("conversation", "early_edits", models.TextField(db_default="")),
        migrations.CreateModel(
            "OutboxItem",
            [
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("scope", DigestField()),
                ("value", JSONTextField()),
            ],
            options={
                "default_permissions": (),
                "indexes": [models.Index(fields=["scope", "id"], name="chat_state_outbox_scope")],
            },
        ),
        migrations.AddField("transcriptentry", "first_turn_id", DigestField(db_default="")),
        migrations.RunPython(
            convert_steps, migrations.RunPython.noop, hints={"model_name": "turnstep"}
        ),
    ]
