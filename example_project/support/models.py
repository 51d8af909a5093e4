from django.db import models


class Refund(models.Model):
    """Stands for a payment provider, which takes an idempotency key."""

    idempotency_key = models.CharField(max_length=200, unique=True)
    turn_id = models.CharField(max_length=40, default="")
    conversation = models.TextField()
    order = models.CharField(max_length=40)
    user_id = models.TextField(default="")
    is_paid_out = models.BooleanField(default=False)

    def __str__(self) -> str:
        return f"refund of order {self.order}"
