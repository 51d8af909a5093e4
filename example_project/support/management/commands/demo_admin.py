import secrets
from typing import Any

from django.contrib.auth.models import User
from django.core.management.base import BaseCommand


class Command(BaseCommand):
    help = "Give the superuser 'demo' a new random password, and print it."

    def handle(self, *args: Any, **options: Any) -> None:
        password = secrets.token_urlsafe(12)
        rights = {"is_staff": True, "is_superuser": True}
        user, _ = User.objects.get_or_create(username="demo", defaults=rights)
        user.set_password(password)
        user.save()
        self.stdout.write(f"Admin login: demo  password: {password}")
