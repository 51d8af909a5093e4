"""Tells whether a database has been migrated for this app."""

from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.db import DatabaseError, connections


def lacks_tables(alias: str) -> bool:
    table = apps.get_model("chat_state", "Turn")._meta.db_table
    try:
        return table not in connections[alias].introspection.table_names()
    except ImproperlyConfigured:  # The project has no database.
        return True
    except DatabaseError:  # The store then reports its outage.
        return False
