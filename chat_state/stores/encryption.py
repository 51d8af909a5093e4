"""The keys of ``CHAT_STATE_ENCRYPTION_KEYS``. The first encrypts, and any of them decrypts."""

from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from django.core.exceptions import ImproperlyConfigured

from chat_state.exceptions import MissingKey
from chat_state.internals import setting

if TYPE_CHECKING:
    from cryptography.fernet import Fernet

SETTING = "CHAT_STATE_ENCRYPTION_KEYS"
# No text in UTF-8 has this byte.
_BOUND = b"\xff"


class Decrypted(NamedTuple):
    text: str
    is_newest: bool
    """Whether the text was encrypted with the newest key."""
    is_bound: bool
    """Whether the token named where it is stored. Those of 0.3.0 do not, until encrypted anew."""


def keys() -> list["Fernet"]:
    """The configured keys, newest first. Empty if encryption is off."""
    given = setting(SETTING, ())
    if not isinstance(given, (list, tuple)):
        raise ImproperlyConfigured(f"{SETTING} must be a list of keys, with the newest first.")
    try:
        return _parsed(*given) if given else []
    except ImportError:
        raise ImproperlyConfigured(f"{SETTING} needs the 'encryption' extra.") from None
    except (TypeError, ValueError):
        raise ImproperlyConfigured(
            f"A key in {SETTING} is not 32 bytes in URL-safe base64. "
            "Make one with cryptography.fernet.Fernet.generate_key()."
        ) from None


@lru_cache(maxsize=4)
def _parsed(*given: str | bytes) -> list["Fernet"]:
    return [*map(parse, given)]


def parse(key: str | bytes) -> "Fernet":
    from cryptography.fernet import Fernet  # noqa: PLC0415

    return Fernet(key)


def new_key() -> str:
    return keys()[0].generate_key().decode()


def encrypt(key: "Fernet", text: str, place: str) -> str:
    """Encrypt the text along with ``place``, which names where it is stored."""
    return key.encrypt(_label(place) + text.encode(errors="surrogatepass")).decode()


def decrypt(token: str, place: str) -> Decrypted:
    for age, key in enumerate(keys()):
        with suppress(_invalid_token()):
            plain = key.decrypt(token)
            is_bound = plain.startswith(_BOUND)
            if not is_bound or plain.startswith(label := _label(place)):
                text = plain[len(label) :] if is_bound else plain
                return Decrypted(text.decode(errors="surrogatepass"), age == 0, is_bound)
    raise missing_key()


def missing_key() -> MissingKey:
    return MissingKey(
        f"No key in {SETTING} opens this stored content. Put back the key that it was written "
        "with. If that is there, the content has been altered or moved."
    )


def _label(place: str) -> bytes:
    return _BOUND + place.encode(errors="surrogatepass") + _BOUND


def _invalid_token() -> type[Exception]:
    from cryptography.fernet import InvalidToken  # noqa: PLC0415

    return InvalidToken
