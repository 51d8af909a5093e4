"""The keys of ``CHAT_STATE_ENCRYPTION_KEYS``. The first encrypts, and any of them decrypts."""

from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured

from chat_state.exceptions import MissingKey

if TYPE_CHECKING:
    from cryptography.fernet import Fernet

SETTING = "CHAT_STATE_ENCRYPTION_KEYS"


def keys() -> list["Fernet"]:
    """None if encryption is off."""
    given = getattr(settings, SETTING, ())
    if not isinstance(given, list | tuple) or not all(isinstance(k, str | bytes) for k in given):
        raise ImproperlyConfigured(f"{SETTING} must be a list of keys, with the newest first.")
    return _parsed(tuple(given)) if given else []


@lru_cache(maxsize=4)
def _parsed(given: tuple[str | bytes, ...]) -> list["Fernet"]:
    try:
        from cryptography.fernet import Fernet  # noqa: PLC0415

        return [Fernet(key) for key in given]
    except ImportError:
        raise ImproperlyConfigured(f"{SETTING} needs the 'encryption' extra.") from None
    except ValueError:
        raise ImproperlyConfigured(
            f"A key in {SETTING} is not 32 bytes in URL-safe base64. "
            "Make one with cryptography.fernet.Fernet.generate_key()."
        ) from None


def encrypt(key: "Fernet", text: str) -> str:
    return key.encrypt(text.encode(errors="surrogatepass")).decode()


def decrypt(token: str) -> tuple[str, bool]:
    """The text, and whether it is under the newest key."""
    for age, key in enumerate(keys()):
        from cryptography.fernet import InvalidToken  # noqa: PLC0415

        with suppress(InvalidToken):
            return key.decrypt(token).decode(errors="surrogatepass"), age == 0
    raise MissingKey(
        f"No key in {SETTING} opens this stored content. Put back the key that it was written "
        "with. If that is there, the content has been altered."
    )
