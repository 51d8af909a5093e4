from django.db import models

from chat_state.fields import AnyTextField


class Line(models.Model):
    """What the web page shows. On Slack and Telegram, the platform keeps this."""

    conversation = models.CharField(max_length=100, db_index=True)
    key = models.CharField(max_length=200, unique=True, null=True)  # noqa: DJ001
    """Names a line that must be shown once, though two places may write it."""
    event_id = models.CharField(max_length=100)
    kind = models.CharField(max_length=10)
    text = AnyTextField()
    outcome = models.CharField(max_length=20, default="")
    buttons = models.JSONField(default=dict)

    def __str__(self) -> str:
        return f"{self.kind} {self.pk}"


class Refund(models.Model):
    """Stands for a payment provider, which takes an idempotency key."""

    idempotency_key = models.CharField(max_length=100, unique=True)
    turn_id = models.CharField(max_length=40, default="")
    conversation = models.TextField()
    order = models.IntegerField()

    def __str__(self) -> str:
        return f"refund of order {self.order}"
