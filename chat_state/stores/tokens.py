"""Button tokens: a prefix, 72 random bits that find the action, and 54 more for each choice."""

import re
import secrets
from collections.abc import Callable

from chat_state.stores.ids import digest

_MARK = "cs_"
_STEM_LENGTH = len(_MARK) + 12
_TOKEN = re.compile(rf"{_MARK}[A-Za-z0-9_-]{{21}}")
_WHOLE_WORD = re.compile(rf"(?<![A-Za-z0-9]){_TOKEN.pattern}(?![A-Za-z0-9_-])")
_ANYWHERE = re.compile(f"(?=({_TOKEN.pattern}))")
_HIDDEN = "[token]"


def mint(count: int) -> list[str]:
    """Make ``count`` tokens for one action. Knowing one does not reveal another."""
    stem = _MARK + secrets.token_urlsafe(9)
    return [stem + secrets.token_urlsafe(9)[:9] for _ in range(count)]


def is_token(text: str) -> bool:
    """Whether the text has the form of a token, which another feature's button will not."""
    return bool(_TOKEN.fullmatch(text))


def action_id(key_prefix: str, token: str) -> str:
    """The id of the action that a token belongs to."""
    return digest(key_prefix, "action", token[:_STEM_LENGTH])


def redact(text: str) -> str:
    """Hide each word that has the form of a token, where no store can be asked."""
    return _WHOLE_WORD.sub(_HIDDEN, text)


def redact_real(text: str, is_ours: Callable[[str], bool]) -> str:
    """Hide the tokens of stored actions, wherever they stand, and nothing else."""
    for token in {*_ANYWHERE.findall(text)}:
        text = text.replace(token, _HIDDEN) if is_ours(token) else text
    return text
