from uuid import uuid4

import pytest
from django.apps import apps
from django.test import Client, override_settings

from tests.support.backends import store_setting


@pytest.fixture
def empty(backend, store):
    """The admin shows all prefixes, so clear what other tests left, and make ours the default."""
    clear_tables(getattr(store, "using", "default"))
    apps.get_model("admin.LogEntry").objects.all().delete()
    with override_settings(CHAT_STATE={"default": store_setting(backend, store.key_prefix)}):
        yield
    clear_tables("default")  # The admin's batches are under the default prefix.


def clear_tables(using):
    tables = apps.get_app_config("chat_state").get_models()
    for table in sorted(tables, key=lambda t: not (hasattr(t, "turn") or hasattr(t, "file"))):
        table.objects.all()._raw_delete(using)


@pytest.fixture
def staff(empty):
    """A client with these permissions, or a superuser's. Its paths start at our app."""

    from django.contrib.auth.models import Permission, User

    def log_in(*codenames):
        user = User.objects.create(username=uuid4().hex, is_staff=True, is_superuser=not codenames)
        user.user_permissions.set(Permission.objects.filter(codename__in=codenames))
        client = Client()
        client.force_login(user)
        return client

    return log_in
