"""The columns of 0.4.0."""

from django.db import migrations, models

from chat_state.fields import AnyTextField


class Migration(migrations.Migration):
    dependencies = [("chat_state", "0005_format_3")]

    operations = [
        migrations.AddField("turn", "blame", models.IntegerField(db_default=0)),
        migrations.AddField("turn", "blame_if_killed", models.IntegerField(db_default=0)),
        migrations.AddField("turn", "service", AnyTextField(db_default="")),
    ]
