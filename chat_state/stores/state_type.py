"""A channel's thread state, as its type or as plain JSON."""

from contextlib import suppress
from typing import Any

from chat_state.exceptions import InvalidState, InvalidValue
from chat_state.stores.codec import decode, dump, encode
from chat_state.stores.typed import Typed


class StateType:
    """Turns a channel's state into JSON and back. No state is None on both sides."""

    def __init__(self, annotation: Any) -> None:
        self._type = None if annotation is None else Typed(annotation, "state")

    def load(self, text: str | None) -> Any:
        if text is None:
            return None
        try:
            return self._type.load(text) if self._type else decode(text)
        except ValueError as error:
            problem = f"no longer fits {self._type.name}. {error}" if self._type else "is damaged."
            raise InvalidState(
                f"The stored state {problem} It is still stored; set_state() replaces it."
            ) from None

    def dump(self, value: Any, *, over: str | None = None) -> str | None:
        """The state as JSON.

        Keys of the stored state ``over`` that the type does not know are kept.
        """
        if value is None:
            return None
        try:
            text = self._type.dump(value, keep_keys=True) if self._type else encode(value)
        except InvalidValue as error:
            raise InvalidState(f"The state cannot be stored. {error}") from None
        return _merged(self._type, over, text) if self._type and over else text


def _merged(kind: Typed, before: str, text: str) -> str:
    old, known = decode(before), kind.plain(kind.load(before))
    if old == known:
        return text
    merged = encode(_with_unknown_keys(old, known, decode(text)))
    with suppress(InvalidValue):
        # The type may read such a key after all, as a field's earlier name.
        if kind.load(merged) == kind.load(text):
            return merged
    return text


def _with_unknown_keys(old: Any, known: Any, new: Any) -> Any:
    """``new``, plus the keys of ``old`` that ``known``, the type's view of ``old``, lacks."""
    if all(isinstance(each, dict) for each in (old, known, new)):
        unknown = {key: old[key] for key in old if key not in known and key not in new}
        nested = {
            key: _with_unknown_keys(old[key], known[key], new[key])
            for key in new.keys() & old.keys() & known.keys()
        }
        return new | nested | unknown
    if all(isinstance(each, list) for each in (old, known, new)) and len(old) == len(known):
        sources = _sources(known, new)
        return [
            _with_unknown_keys(old[sources[at]], known[sources[at]], item)
            if at in sources
            else item
            for at, item in enumerate(new)
        ]
    return new


def _sources(known: list[Any], new: list[Any]) -> dict[int, int]:
    """Map each index of ``new`` to its old index.

    An equal item may have moved; an edited one has not.
    """
    unused: dict[str, list[int]] = {}
    for at, item in reversed(list(enumerate(known))):
        unused.setdefault(dump(item), []).append(at)
    sources = {at: was.pop() for at, item in enumerate(new) if (was := unused.get(dump(item)))}
    return {at: at for left in unused.values() for at in left} | sources
