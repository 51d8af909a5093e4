"""Values of a user's type as JSON. Only a value that reads back equal is stored."""

from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from chat_state.exceptions import InvalidValue
from chat_state.stores.codec import encode


class Typed:
    """Validates and serialises one type with pydantic.

    Errors never quote the value: it may be secret.
    """

    def __init__(self, annotation: Any, option: str) -> None:
        self.name = getattr(annotation, "__name__", repr(annotation))
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(annotation)
            self._adapter.rebuild()
        except (PydanticUserError, NameError, SyntaxError, TypeError) as error:
            raise InvalidValue(f"{option} must be a type that pydantic takes: {error}") from None

    def load(self, text: str) -> Any:
        try:
            return self._adapter.validate_json(text)
        except ValidationError as error:
            raise self._invalid(error) from None

    def dump(self, given: Any, *, keep_keys: bool = False) -> str:
        """The text to store. With ``keep_keys``, a dict may have no key that the type drops."""
        try:
            value = self._adapter.validate_python(given)
            text = encode(plain := self.plain(value))
        except ValidationError as error:
            raise self._invalid(error) from None
        except ValueError as error:
            raise InvalidValue(str(error)) from None
        # Loading the dump catches what validate_python lets by, such as a mutated model.
        same = self.load(text) == value
        if keep_keys and isinstance(given, dict) and isinstance(plain, dict):
            taken = value if isinstance(value, dict) else getattr(value, "model_fields_set", ())
            same = same and given.keys() <= {*plain, *taken}
        if not same:
            raise InvalidValue(
                f"This {self.name} would not read back equal. Look for a secret, excluded, "
                "private or unknown field, or an alias that only reads or only writes."
            )
        return text

    def plain(self, value: Any) -> Any:
        """A valid value as JSON's lists, dicts and scalars."""
        return self._adapter.dump_python(
            value, mode="json", by_alias=True, round_trip=True, warnings=False
        )

    def _invalid(self, error: ValidationError) -> InvalidValue:
        reasons = "; ".join(
            f"{'.'.join(map(str, each['loc'])) or 'the value'}: {each['msg']}"
            for each in error.errors()
        )
        return InvalidValue(f"It is no valid {self.name}: {reasons}.")
