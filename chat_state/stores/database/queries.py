"""Single statements that the ORM does not spell briefly. None of them sends model signals."""

from collections.abc import Iterator
from typing import Any, TypeVar

from django.db import connections
from django.db.models import F, Model, QuerySet

from chat_state.internals import delete_in_one_statement
from chat_state.stores.database.database import Database

M = TypeVar("M", bound=Model)


def insert(using: str, row: Model, *, replace: tuple[str, ...] = ()) -> None:
    """Insert a row.

    On a conflict, set the ``replace`` fields, or else raise, which causes a retry.
    """
    targeted = connections[using].features.supports_update_conflicts_with_target
    type(row)._default_manager.using(using).bulk_create(
        [row],
        update_conflicts=bool(replace),
        update_fields=replace,
        unique_fields=["id"] if replace and targeted else None,
    )


def delete(rows: QuerySet[Any]) -> int:
    connection = connections[rows.db]
    if connection.vendor != "mysql":
        return delete_in_one_statement(rows)
    with connection.execute_wrapper(lambda execute, sql, *rest: execute(by_an_index(sql), *rest)):
        return delete_in_one_statement(rows)


def by_an_index(delete: str) -> str:
    """Make MariaDB delete by an index. It would scan a small table, and wait for locked rows."""
    # Safe mode takes any index that fits. The limit lets it go on if there is none.
    return f"/*M! SET STATEMENT sql_safe_updates = 1 FOR */ {delete} LIMIT {2**62}"


def hold(rows: QuerySet[Any]) -> bool:
    """Lock rows until the transaction ends. Unlike FOR UPDATE, this works on SQLite."""
    return bool(rows.update(prefix=F("prefix")))


def in_pages(database: Database, rows: QuerySet[M, Any], size: int = 1000) -> Iterator[list[Any]]:
    """Read ``values_list("pk", ...)`` in order, holding no connection between the pages."""
    page = rows.order_by("pk")
    while found := database.run(lambda c: list(page.using(c.alias)[:size])):  # noqa: B023
        yield found
        if len(found) < size:
            return
        page = rows.order_by("pk").filter(pk__gt=found[-1][0])


def distinct(rows: QuerySet[Any], column: str, *others: str) -> Iterator[tuple[Any, ...]]:
    """Yield one row for each value of an indexed text column.

    It takes one query for each value, where ``DISTINCT`` would read all rows.
    """
    ordered, last = rows.order_by(column).values_list(column, *others), ""
    while row := ordered.filter(**{f"{column}__gt": last}).first():
        yield row
        last = row[0]
