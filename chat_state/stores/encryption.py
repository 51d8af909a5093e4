"""The keys of ``CHAT_STATE_ENCRYPTION_KEYS``. The first encrypts, and any of them decrypts."""

from functools import lru_cache
from typing import TYPE_CHECKING

from django.core.exceptions import ImproperlyConfigured

from chat_state.exceptions import MissingKey
from chat_state.internals import setting

if TYPE_CHECKING:
    from cryptography.fernet import Fernet

SETTING = "CHAT_STATE_ENCRYPTION_KEYS"


def keys() -> list["Fernet"]:
    """Empty if encryption is off."""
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
    from cryptography.fernet import Fernet  # noqa: PLC0415

    return [Fernet(key) for key in given]


def encrypt(key: "Fernet", text: str) -> str:
    return key.encrypt(text.encode(errors="surrogatepass")).decode()


def decrypt(token: str) -> tuple[str, bool]:
    """The text, and whether it is under the newest key."""
    for age, key in enumerate(keys()):
        try:
            return key.decrypt(token).decode(errors="surrogatepass"), age == 0
        except _invalid_token():
            continue
    raise MissingKey(
        f"No key in {SETTING} opens this stored content. Put back the key that it was written "
        "with. If that is there, the content has been altered."
    )


def _invalid_token() -> type[Exception]:
    from cryptography.fernet import InvalidToken  # noqa: PLC0415

    return InvalidToken
