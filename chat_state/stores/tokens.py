"""Tokens: a mark, 72 random bits that find the action, and 54 more for each choice."""

import re
import secrets

from chat_state.stores.ids import digest

_MARK = "cs_"
_STEM_LENGTH = len(_MARK) + 12
_TOKEN = re.compile(rf"{_MARK}[A-Za-z0-9_-]{{21}}")


def mint(count: int) -> list[str]:
    """Tokens of one action. One of them does not give away another."""
    stem = _MARK + secrets.token_urlsafe(9)
    return [stem + secrets.token_urlsafe(9)[:9] for _ in range(count)]


def is_token(text: str) -> bool:
    """Whether it has the form of one, which another feature's button will not."""
    return bool(_TOKEN.fullmatch(text))


def action_id(key_prefix: str, token: str) -> str:
    """What the token's action is found by."""
    return digest(key_prefix, "action", token[:_STEM_LENGTH])


def redact(text: str) -> str:
    """Hide the tokens that a handler has put into state, a transcript or an error."""
    return _TOKEN.sub("[token]", text)
