from typing import Any

from django.db import migrations, models


def move_outcomes_into_their_lines(apps: Any, schema_editor: Any) -> None:
    lines = apps.get_model("support", "Line").objects.using(schema_editor.connection.alias)
    for outcome in lines.filter(kind="outcome").order_by("id"):
        same = lines.filter(conversation=outcome.conversation, event_id=outcome.event_id)
        line = same.filter(outcome="", id__lt=outcome.id).exclude(kind="outcome").last()
        lines.filter(id=line and line.id).update(outcome=outcome.text)
    lines.filter(kind="outcome").delete()


class Migration(migrations.Migration):
    dependencies = [("support", "0002_longer_idempotency_key")]

    operations = [
        migrations.AddField(
            "line", "key", models.CharField(max_length=200, null=True, unique=True)
        ),
        migrations.AddField("line", "outcome", models.CharField(default="", max_length=20)),
        migrations.AddField("refund", "turn_id", models.CharField(default="", max_length=40)),
        migrations.RunPython(move_outcomes_into_their_lines, migrations.RunPython.noop),
    ]
