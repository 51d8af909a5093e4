"""How the result of a ``once`` step is kept, and given back."""

from collections.abc import Hashable
from functools import lru_cache
from typing import Any

from chat_state.exceptions import InvalidValue
from chat_state.runtime.effects.log import Record
from chat_state.stores.codec import decode, dump, encode
from chat_state.stores.typed import Typed

_ADVICE = "Name its type with returns=, or pass returns=None to keep no result."


# Building pydantic's validator for a type takes longer than the rest of a step.
@lru_cache(maxsize=256, typed=True)
def _cached_type(annotation: Hashable, spelling: str) -> Typed:
    return Typed(annotation, "returns")


def _type_of(annotation: Any) -> Typed:
    try:
        # With its spelling, since int | str equals str | int, and pydantic tells them apart.
        return _cached_type(annotation, repr(annotation))
    except TypeError:  # It is not hashable.
        return Typed(annotation, "returns")


class ResultType:
    """Converts a step's result to and from its record.

    ``returns`` is a type, None for no result, or ``...`` for plain JSON.
    """

    def __init__(self, name: str, returns: Any) -> None:
        self._name, self._wanted = name, returns is not None
        self._type = None if returns is None or returns is ... else _type_of(returns)

    def keep(self, value: object) -> Record:
        """Return the fields to record: the ``result``, or else the reason why there is none."""
        if not self._wanted:
            return {"not_kept": "It ran with returns=None."}
        try:
            return {"result": decode(self._type.dump(value) if self._type else encode(value))}
        except InvalidValue as error:
            return {"not_kept": str(error)}
        except Exception as error:  # From the type's own code. The step has run all the same.
            return {"not_kept": f"Checking it raised {type(error).__name__}."}

    def give(self, record: Record) -> Any:
        """Return the result from a step's record, which is the same on every attempt."""
        if not self._wanted:
            return None
        if "result" not in record:
            raise self._lacking(record["not_kept"])
        try:
            return self._type.load(dump(record["result"])) if self._type else record["result"]
        except InvalidValue as error:
            raise self._lacking(str(error)) from None

    def _lacking(self, reason: str) -> InvalidValue:
        return InvalidValue(
            f"Step {self._name!r} ran, but its result cannot be kept. {reason} {_ADVICE}"
        )
