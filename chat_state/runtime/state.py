"""Typed thread state: only a value that reads back equal is stored."""

from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from chat_state.exceptions import InvalidState, InvalidValue
from chat_state.stores.codec import decode, encode


def _reasons(error: ValidationError) -> str:
    """Without the input, which pydantic's own message quotes."""
    return "; ".join(
        f"{'.'.join(map(str, each['loc'])) or 'the value'}: {each['msg']}"
        for each in error.errors()
    )


class StateType:
    """Turns a channel's state into JSON and back."""

    def __init__(self, annotation: Any) -> None:
        self._name = getattr(annotation, "__name__", repr(annotation))
        self._adapter: TypeAdapter[Any] | None = None
        if annotation is not None:
            try:
                self._adapter = TypeAdapter(annotation)
                self._adapter.rebuild()
            except (PydanticUserError, NameError, SyntaxError, TypeError) as error:
                raise InvalidValue(f"state must be a type that pydantic takes: {error}") from None

    def load(self, text: str | None) -> Any:
        """The stored text as the type."""
        if text is None or self._adapter is None:
            return text and decode(text)
        try:
            return self._adapter.validate_json(text)
        except ValidationError as error:
            raise InvalidState(
                f"The stored state no longer fits {self._name} ({_reasons(error)}). "
                "It is still stored; set_state() replaces it."
            ) from None

    def dump(self, value: Any) -> str | None:
        """The text to store."""
        if value is None:
            return None
        try:
            return encode(value) if self._adapter is None else self._dump(self._adapter, value)
        except ValidationError as error:
            raise InvalidState(f"The state is no valid {self._name}: {_reasons(error)}.") from None
        except ValueError as error:
            raise InvalidState(f"The state cannot be stored. {error}") from None

    def _dump(self, adapter: TypeAdapter[Any], given: Any) -> str:
        value = adapter.validate_python(given)
        plain = adapter.dump_python(
            value, mode="json", by_alias=True, round_trip=True, warnings=False
        )
        text = encode(plain)
        # Validating the dump catches what validate_python lets by, such as a mutated model.
        same = adapter.validate_json(text) == value
        if isinstance(given, dict) and isinstance(plain, dict):
            taken = value if isinstance(value, dict) else getattr(value, "model_fields_set", ())
            same = same and given.keys() <= {*plain, *taken}
        if not same:
            raise InvalidState(
                f"This {self._name} would not read back equal. Look for a secret, excluded, "
                "private or unknown field, or an alias that only reads or only writes."
            )
        return text
