"""Model fields that behave alike on every database, whatever its charset or time zone."""

from __future__ import annotations

import os
import re
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from django.core.checks import CheckMessage
from django.db import models
from django.db.backends.base.base import BaseDatabaseWrapper

if TYPE_CHECKING:
    _CharField = models.CharField[str, str]
    _TextField = models.TextField[Any, str]
    _FloatField = models.FloatField[Any, Any]
else:
    _CharField, _TextField, _FloatField = models.CharField, models.TextField, models.FloatField

# U+FDD0 is a noncharacter, which Unicode sets aside for uses such as this one.
_UNSTORABLE = re.compile("[\0\ud800-\udfff\ufdd0]")
_ESCAPED = re.compile("\ufdd0([0-9a-f]{4})")


def escape(text: str) -> str:
    """Spell out NUL and lone surrogates, which databases and their drivers refuse."""
    if text.isascii() and "\0" not in text:
        return text
    return _UNSTORABLE.sub(lambda found: f"\ufdd0{ord(found[0]):04x}", text)


def unescape(text: str) -> str:
    if "\ufdd0" not in text:
        return text
    return _ESCAPED.sub(lambda found: chr(int(found[1], 16)), text)


def new_id() -> str:
    """Return a random id, for a record that has no natural one."""
    return os.urandom(12).hex()


class DigestField(_CharField):
    """A hex digest, compared byte by byte. Rows are found by these, never by their text."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "max_length": 40})

    def db_type(self, connection: BaseDatabaseWrapper) -> str | None:
        return {
            # Not spelled "varchar", for which Django would add a second index for LIKE.
            "postgresql": 'character varying(40) COLLATE "C"',
            "mysql": "varchar(40) CHARACTER SET ascii COLLATE ascii_bin",
        }.get(connection.vendor) or super().db_type(connection)


class JSONTextField(_TextField):
    """JSON as the codec wrote it. ``JSONField`` would reorder keys and refuse NUL."""

    def db_type(self, connection: BaseDatabaseWrapper) -> str | None:
        if connection.vendor == "mysql":
            return "longtext CHARACTER SET utf8mb4"
        return super().db_type(connection)


class AnyTextField(JSONTextField):
    """Any Python string, still readable and searchable in SQL."""

    def get_prep_value(self, value: Any) -> Any:
        return escape(value) if isinstance(value, str) else value

    def from_db_value(self, value: str | None, *args: Any) -> str | None:
        return value and unescape(value)

    def value_to_string(self, obj: models.Model) -> str:
        """Escape the text for ``dumpdata``, whose formats cannot hold a lone surrogate either."""
        return escape(super().value_to_string(obj))

    def to_python(self, value: Any) -> Any:
        return unescape(value) if isinstance(value, str) else super().to_python(value)


class MomentField(_FloatField):
    """An aware ``datetime`` kept as Unix time, so that ``USE_TZ`` cannot move it."""

    def get_prep_value(self, value: Any) -> Any:
        return value.timestamp() if isinstance(value, datetime) else super().get_prep_value(value)

    def to_python(self, value: Any) -> Any:
        return datetime.fromisoformat(value) if isinstance(value, str) else value

    def from_db_value(self, value: float | None, *args: Any) -> datetime | None:
        return None if value is None else datetime.fromtimestamp(value, UTC)


class StoredGeneratedField(models.GeneratedField):
    """Django's field, without the checks that connect, so that a command starts in an outage.

    Each database that Django supports has stored generated columns.
    """

    def check(self, **kwargs: Any) -> list[CheckMessage]:
        return super().check(**kwargs | {"databases": None})

    def deconstruct(self) -> Any:
        name, _path, arguments, options = super().deconstruct()
        return name, "django.db.models.GeneratedField", arguments, options
