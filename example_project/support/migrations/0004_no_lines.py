from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("support", "0003_outcomes_and_keys")]

    operations = [
        migrations.DeleteModel("Line"),
        migrations.AlterField("refund", "order", models.CharField(max_length=40)),
        migrations.AlterField(
            "refund", "idempotency_key", models.CharField(max_length=200, unique=True)
        ),
    ]
