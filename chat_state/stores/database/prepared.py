"""Has PostgreSQL keep the plans of our statements, which take longer to plan than to run.

A statement's name is a digest of its text, so a pooler that mixes sessions up can cause an error,
but never the wrong statement. After that error the process prepares no more on that database.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from django.db import Error
from django.db.backends.base.base import BaseDatabaseWrapper

from chat_state.stores.database.errors import code_of
from chat_state.stores.ids import digest

_PARAMETER = re.compile(r"%\((\w+)\)s")
# A plan that is made for few rows would else read or sort them all once they are many.
PLANNER_SETTINGS = (
    "set_config('enable_seqscan', 'off', true)",
    "set_config('enable_sort', 'off', true)",
    "set_config('plan_cache_mode', 'force_generic_plan', true)",
)
# The name is unknown, it is taken, or a migration has changed the statement's columns.
_OTHER_SESSION = {"26000", "42P05", "0A000"}

_pooled: set[tuple[object, ...]] = set()


class PreparedStatement(NamedTuple):
    name: str
    parameters: tuple[str, ...]
    body: str
    execution: str


@lru_cache(maxsize=1024)
def parse(text: str) -> PreparedStatement:
    names = tuple(dict.fromkeys(_PARAMETER.findall(text)))
    body = _PARAMETER.sub(lambda found: f"${names.index(found[1]) + 1}", text)
    name = f"chat_state_{digest(text)[:24]}"
    # The settings go as more arguments, which are worked out before the statement is planned.
    arguments = ", ".join(["%s"] * len(names) + [*PLANNER_SETTINGS])
    return PreparedStatement(name, names, body, f"EXECUTE {name}({arguments})")


def run(
    connection: BaseDatabaseWrapper, text: str, params: Any, *, prepare: bool
) -> tuple[list[Any], int]:
    """A statement's rows, and how many it has changed. Only one with named params is prepared."""
    if prepare and isinstance(params, Mapping) and (known := _prepared_on(connection)) is not None:
        try:
            return _execute(connection, parse(text), params, known)
        except Error as error:
            if not note_if_pooled(connection, code_of(error)):
                raise
    with connection.cursor() as cursor:
        cursor.execute(text, params)
        return list(cursor.fetchall()) if cursor.description else [], cursor.rowcount


def _execute(
    connection: BaseDatabaseWrapper,
    statement: PreparedStatement,
    params: Mapping[str, Any],
    known: set[str],
) -> tuple[list[Any], int]:
    values, sent = [params[name] for name in statement.parameters], statement.execution
    if statement.name not in known:
        given = (*values, *PLANNER_SETTINGS)
        types = ", ".join("text" if isinstance(value, str) else "unknown" for value in given)
        sent = f"PREPARE {statement.name}({types}) AS {statement.body}; {sent}"
        known.add(statement.name)  # It stays prepared, even if this execution fails.
    with connection.cursor() as wrapper:
        wrapper.execute(sent, values)
        cursor = wrapper.cursor
        cursor.nextset()  # Past the result of PREPARE, if there was one.
        return cursor.fetchall() if cursor.pgresult.nfields else [], cursor.rowcount


def note_if_pooled(connection: BaseDatabaseWrapper, state: object) -> bool:
    """Whether this SQLSTATE shows that a pooler mixes sessions up. If so, remember that."""
    if state in _OTHER_SESSION:
        _pooled.add(_address(connection))
    return state in _OTHER_SESSION


def is_pooled(connection: BaseDatabaseWrapper) -> bool:
    return bool(_pooled) and _address(connection) in _pooled


def _address(connection: BaseDatabaseWrapper) -> tuple[object, ...]:
    settings = connection.settings_dict
    return settings["HOST"], settings["PORT"], settings["NAME"]


def _prepared_on(connection: BaseDatabaseWrapper) -> set[str] | None:
    """The names prepared on this connection, or None where statements cannot be prepared.

    That includes a transaction, in which an error or a setting would outlast our statement.
    """
    driver = connection.connection
    if not hasattr(driver, "pgconn") or connection.in_atomic_block:  # Only psycopg 3 has that.
        return None
    if connection.settings_dict["OPTIONS"].get("server_side_binding"):
        return None
    if is_pooled(connection):
        return None
    return vars(driver).setdefault("chat_state_prepared", set())  # type: ignore[no-any-return]
