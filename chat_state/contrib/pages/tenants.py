"""Where users live under django-tenants."""

from django.conf import settings
from django.contrib.auth import get_user_model
from django.db import connections


def schema_of_users() -> str | None:
    """The selected schema if each tenant has its own users, whose keys then repeat, else None."""
    connection = connections[getattr(settings, "TENANT_DB_ALIAS", "default")]
    if (schema := getattr(connection, "schema_name", None)) is None:
        return None
    app = get_user_model()._meta.app_config
    names = {app.name, f"{type(app).__module__}.{type(app).__name__}"}
    return None if names.isdisjoint(_tenant_apps()) else str(schema)


def _tenant_apps() -> list[str]:
    if not getattr(settings, "HAS_MULTI_TYPE_TENANTS", False):
        return list(getattr(settings, "TENANT_APPS", ()))
    public = getattr(settings, "PUBLIC_SCHEMA_NAME", "public")
    types = getattr(settings, "TENANT_TYPES", {})
    return [app for name, each in types.items() if name != public for app in each["APPS"]]
