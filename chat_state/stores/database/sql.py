"""The pieces of which statements about records are built, in each database's dialect.

A statement is built once for each shape of query, guard or write, from the first that has that
shape. It knows where its values are found in any other.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from operator import attrgetter, getitem
from typing import Any

from django.apps import apps
from pydantic_core import to_json

from chat_state.stores.backend import (
    Add,
    Count,
    Delete,
    FromNow,
    Get,
    Has,
    Lacks,
    Patch,
    Put,
    Range,
)
from chat_state.stores.database.clock import NOW_SQL
from chat_state.stores.schema import Kind, Where

Path = tuple[Any, ...]
"""The name of an operation's field, and then the keys that lead to one value inside it."""

# The fields in which operations of one shape differ.
_VARYING: dict[type, tuple[str, ...]] = {
    Get: ("ids", "where"),
    Range: ("group", "limit", "start", "stop", "where", "after"),
    Count: ("group", "group"),
    Has: ("id", "where"),
    Lacks: ("id", "id"),
    Add: ("row", "times", "cap"),
    Put: ("row", "times"),
    Patch: ("ids", "row", "times", "where"),
    Delete: ("ids", "where"),
}
_VALUES_OF: dict[type, Callable[[Any], Any]] = {
    **{form: attrgetter(*names) for form, names in _VARYING.items()},
    # A row goes without the names of its fields.
    Add: lambda add: ([*add.row.values()], add.times, add.cap),
    Put: lambda put: ([*put.row.values()], put.times),
    Patch: lambda patch: (patch.ids, [*patch.row.values()], patch.times, patch.where),
}
_POSTGRES_TYPES = {str: "text", bool: "boolean", int: "int8", float: "float8", FromNow: "float8"}


class Statement:
    """The SQL for one shape of operation, and where in an operation its parameters are found.

    With ``in_json``, which is for PostgreSQL, all values travel as one parameter. That is far
    quicker to send than one for each.
    """

    def __init__(
        self, vendor: str, prefix: str, operations: Sequence[Any], *, in_json: bool
    ) -> None:
        self.vendor, self.in_json, self.now, self.text = vendor, in_json, NOW_SQL[vendor], ""
        self.at = 0
        """The number of the operation whose SQL is being built."""
        self._prefix, self._examples = prefix, operations
        self._paths: dict[str, tuple[int, str, Path]] = {}
        self._times: list[str] = []
        self._takes_row = False
        self._lists: list[tuple[list[str], int, str, Path]] = []

    def set_text(self, text: str, named_queries: Sequence[str] = ()) -> None:
        given = ["given AS MATERIALIZED (SELECT %(given)s::jsonb AS value)"] * self.in_json
        named = ", ".join([*given, *named_queries])
        self.text, self._examples = f"WITH {named} {text}" if named else text, ()

    def params(self, operations: Sequence[Any]) -> dict[str, Any]:
        if self.in_json:
            values = [_VALUES_OF[type(each)](each) for each in operations]
            return {"given": to_json(values).decode(), "prefix": self._prefix}
        params = {name: _found(operations, *where) for name, where in self._paths.items()}
        for name in self._times:  # No driver takes a subclass of float.
            params[name] = None if params[name] is None else float(params[name])
        for names, *where in self._lists:
            listed = _found(operations, *where)  # type: ignore[arg-type]
            params.update(zip(names, [*listed, *[listed[0]] * len(names)], strict=False))
        if self._takes_row:
            params.update(operations[0].row)
        params["prefix"] = self._prefix
        return params

    def example(self, *path: Any) -> Any:
        return _found(self._examples, self.at, path[0], path[1:])

    def json(self, *path: Any, as_text: bool = False) -> str:
        """SQL that picks one value out of the single JSON parameter."""
        field = _VARYING[type(self._examples[self.at])].index(path[0])
        inner = path[1:]
        if path[0] == "row" and inner:
            inner = ([*self.example("row")].index(inner[0]),)
        keys = ",".join(map(str, (self.at, field, *inner)))
        return f"(SELECT value {'#>>' if as_text else '#>'} '{{{keys}}}' FROM given)"

    def param(self, *path: Any) -> str:
        if self.in_json:
            return f"{self.json(*path, as_text=True)}::{_POSTGRES_TYPES[type(self.example(*path))]}"
        self._paths[name := f"p{len(self._paths)}"] = self.at, path[0], path[1:]
        return f"%({name})s"

    def row_params(self, names: Iterable[str]) -> dict[str, str]:
        """A parameter for each of these fields, in a statement that makes only one write."""
        self._takes_row = True
        return {name: f"%({name})s" for name in names}

    def from_now(self, *path: Any) -> str:
        """SQL for a time some seconds from now. It is null if the seconds are None."""
        seconds = self.json(*path, as_text=True) if self.in_json else self.param(*path)
        self._times += [*self._paths][-1:]
        return f"{self.now} + {seconds}{'::float8' * (self.vendor == 'postgresql')}"

    def value(self, *path: Any) -> str:
        is_time = isinstance(self.example(*path), FromNow)
        return self.from_now(*path) if is_time else self.param(*path)

    def among(self, column: str, *path: Any) -> str:
        """The condition that a column has one of a list's values."""
        size = list_shape(self.example(*path), self.in_json)
        if size <= 1:
            return f"{column} = {self.param(*path, 0)}" if size else "1 = 0"
        if self.in_json:
            return f"{column} = ANY(ARRAY(SELECT jsonb_array_elements_text({self.json(*path)})))"
        names = [f"list{len(self._lists)}_{number}" for number in range(size)]
        self._lists.append((names, self.at, path[0], path[1:]))
        return f"{column} IN ({', '.join(f'%({name})s' for name in names)})"

    def conditions(self, kind: Kind[Any]) -> list[str]:
        """The SQL conditions for the operation's ``where``."""
        spelled = []
        for number, (name, test, value) in enumerate(getattr(self._examples[self.at], "where", ())):
            path, column = ("where", number, 2), self.column(kind, name)
            if test.endswith("in"):
                spelled.append(f"{test[:-2]}({self.among(column, *path)})")
            else:
                spelled.append(
                    f"{column} IS NULL" if value is None else f"{column} {test} {self.value(*path)}"
                )
        return spelled

    def filter(self, kind: Kind[Any]) -> str:
        """The conditions in a ``coalesce``, so that the planner picks no index for them."""
        conditions = self.conditions(kind)
        return f" AND coalesce({' AND '.join(conditions)}, false)" if conditions else ""

    def these(self, kind: Kind[Any]) -> str:
        """The condition for the operation's ``ids`` and ``where``."""
        return self.among(self.column(kind, "id"), "ids") + self.filter(kind)

    def column(self, kind: Kind[Any], name: str) -> str:
        quote = "`" if self.vendor == "mysql" else '"'
        return f"{quote}{kind.column(name)}{quote}"


def table(kind: Kind[Any]) -> str:
    return f"chat_state_{kind.model.lower()}"


def model_of(kind: Kind[Any]) -> Any:
    return apps.get_model("chat_state", kind.model)


def list_shape(values: Sequence[str], in_json: bool) -> int:
    """How many parameters a list takes. It is rounded up, so that few statements are built."""
    if (size := len(values)) <= 1:
        return size
    return 2 if in_json else 1 << (size - 1).bit_length()


def where_shape(where: Where, in_json: bool) -> tuple[Any, ...]:
    return tuple(
        [
            (name, test, list_shape(value, in_json) if type(value) is list else type(value))
            for name, test, value in where
        ]
    )


def _found(operations: Sequence[Any], at: int, field: str, keys: Path) -> Any:
    return reduce(getitem, keys, getattr(operations[at], field))
