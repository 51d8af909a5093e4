"""The admin lists turns in their order of arrival, and can erase a conversation."""

from django.db import migrations, models
from django.db.models.functions import Coalesce

from chat_state.fields import MomentField


class Migration(migrations.Migration):
    dependencies = [("chat_state", "0003_agent_memory")]

    operations = [
        migrations.AlterModelOptions(
            "conversation",
            {
                "default_permissions": ("view",),
                "permissions": (("erase_conversation", "Can erase a conversation"),),
                "verbose_name": "conversation",
                "verbose_name_plural": "conversations",
            },
        ),
        migrations.AddField(
            "turn",
            "arrival",
            models.GeneratedField(
                db_persist=True,
                expression=Coalesce("arrived_at", "queued_at"),
                output_field=MomentField(),
            ),
        ),
        migrations.AddIndex(
            "turn", models.Index(fields=["status", "arrival", "id"], name="chat_state_turn_arrival")
        ),
    ]
