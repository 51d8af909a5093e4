"""The database's clock."""

from typing import Any

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Expression, Q
from django.db.models.expressions import Combinable

from chat_state.fields import MomentField

# UTC whatever the session's zone, and moving inside a transaction. Django's Now() is neither.
NOW_SQL = {
    "postgresql": "date_part('epoch', statement_timestamp())",
    "mysql": "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) / 1e6)",
    "sqlite": "((julianday('now') - 2440587.5) * 86400.0)",
}


class Now(Expression):
    """The database's time, in Unix seconds."""

    output_field = MomentField()

    def as_sql(self, compiler: Any, connection: BaseDatabaseWrapper) -> tuple[str, tuple[()]]:
        return NOW_SQL[connection.vendor], ()


def after(ttl: float | None) -> Combinable | None:
    return None if ttl is None else Now() + ttl


def live() -> Q:
    return Q(expires_at=None) | Q(expires_at__gt=Now())


def read_clock(using: str) -> float:
    connection = connections[using]
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT {NOW_SQL[connection.vendor]}")
        return float(cursor.fetchone()[0])
