"""Cuts a long text into messages."""

from bisect import bisect_right
from collections.abc import Callable, Iterator


def split(text: str, limit: int, width: Callable[[str], int]) -> Iterator[str]:
    """Parts whose ``width`` is within the limit, and of which none is blank.

    A part depends on no text after it, so the full parts of a stream never change.
    """
    text, start = text.encode(errors="replace").decode(), 0  # No platform takes a lone surrogate.
    while window := text[start : start + limit + 1]:
        part = _first_part(window, limit, width)
        start += len(part)
        if part.strip():
            yield part


def _first_part(text: str, limit: int, width: Callable[[str], int]) -> str:
    fits = bisect_right(range(1, len(text) + 1), limit, key=lambda end: width(text[:end]))
    if fits < len(text):
        for gap in ("\n\n", "\n", " "):
            if (at := text.rfind(gap, fits // 2, fits)) >= 0:
                return text[: at + len(gap)]
    return text[:fits]
