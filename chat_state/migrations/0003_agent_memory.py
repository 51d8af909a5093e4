"""Entries gain an actor and data. States and subscriptions can be found by their channel."""

from collections import defaultdict
from typing import Any

from django.db import migrations, models

from chat_state.fields import AnyTextField, DigestField, JSONTextField, MomentField
from chat_state.stores.ids import digest


def fill_scopes(apps: Any, schema_editor: Any) -> None:
    """By id, since a collation may take two channels' names for one."""
    for name in ("Subscription", "ThreadState"):
        rows = apps.get_model("chat_state", name).objects.using(schema_editor.connection.alias)
        named, last = rows.order_by("pk").values_list("pk", "prefix", "channel"), ""
        while page := list(named.filter(pk__gt=last)[:900]):
            by_scope = defaultdict(list)
            for last, prefix, channel in page:
                if channel:
                    by_scope[digest(prefix, "channel", channel)].append(last)
            for scope, ids in by_scope.items():
                rows.filter(pk__in=ids).update(scope=scope, active_at=0)


class Migration(migrations.Migration):
    dependencies = [("chat_state", "0002_turn_engine")]

    operations = [
        migrations.AddField("transcriptentry", "actor", AnyTextField("actor", db_default="")),
        migrations.AddField("transcriptentry", "data", JSONTextField(db_default="")),
        migrations.AddField("subscription", "scope", DigestField(db_default="")),
        migrations.AddField("subscription", "active_at", MomentField(null=True)),
        migrations.AddField("threadstate", "scope", DigestField(db_default="")),
        migrations.AddField("threadstate", "active_at", MomentField(null=True)),
        migrations.RunPython(
            fill_scopes, migrations.RunPython.noop, hints={"model_name": "threadstate"}
        ),
        migrations.AddIndex(
            "transcriptentry",
            models.Index(fields=["conversation_ref", "id"], name="chat_state_entry_group"),
        ),
        migrations.AddIndex(
            "subscription",
            models.Index(fields=["scope", "id"], name="chat_state_subscription_scope"),
        ),
        migrations.AddIndex(
            "threadstate", models.Index(fields=["scope", "id"], name="chat_state_state_scope")
        ),
    ]
