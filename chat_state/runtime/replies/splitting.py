"""Cuts a reply into messages."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby

from wcwidth import grapheme_boundary_before

from chat_state.runtime.outlet import Outlet, Part, Span
from chat_state.runtime.replies.spans import spans_of


def parts_of(text: str, is_markdown: bool, outlet: Outlet) -> list[Part]:
    """Split a reply's text into parts that each fit the outlet. No part is blank."""
    text = text.encode(errors="replace").decode()  # No platform takes a lone surrogate.
    spans: Sequence[Span] = [Span(text)]
    if is_markdown and outlet.markup != "markdown":
        styled = Part(tuple(spans_of(text)))
        if styled.text.strip():
            spans = (styled if outlet.markup == "spans" else styled.plain()).spans
    return [part for part in _Splitter(spans, outlet).parts() if part.text.strip()]


class _Splitter:
    """Cuts spans into parts that fit an outlet. Positions are offsets in the spans' joined text."""

    def __init__(self, spans: Sequence[Span], outlet: Outlet) -> None:
        self._spans, self._outlet = spans, outlet
        self._text = "".join(span.text for span in spans)
        self._starts = [0, *accumulate(len(span.text) for span in spans)]
        self._units: list[tuple[int, int]] = []
        """Where each link and code block starts and ends."""
        at = 0
        for is_unit, group in groupby(spans, lambda span: span.link or span.block == "code"):
            start, at = at, at + sum(len(span.text) for span in group)
            self._units += [(start, at)] if is_unit else []

    def parts(self) -> Iterator[Part]:
        start = 0
        while start < len(self._text):
            end = self._end_of_part(start)
            yield self._between(start, end)
            start = end

    def _end_of_part(self, start: int) -> int:
        last = min(start + self._outlet.limit, len(self._text))
        if not self._fits(start, last):
            ends = range(start + 1, last)
            last = start + max(1, bisect_left(ends, True, key=lambda e: not self._fits(start, e)))
        if last == len(self._text):
            return last
        end = self._outside_unit(start, self._at_gap(start, last), last)
        # With the next character, which shows whether a grapheme goes on.
        window = self._text[start : end + 1]
        return start + (int(grapheme_boundary_before(window, len(window))) or end - start)

    def _at_gap(self, start: int, last: int) -> int:
        for gap in ("\n\n", "\n", " "):
            if (at := self._text.rfind(gap, (start + last) // 2, last)) >= 0:
                return at + len(gap)
        return self._text.rfind(" ", start, last) + 1 or last

    def _outside_unit(self, start: int, end: int, limit: int) -> int:
        """Move the cut at ``end`` out of a link or a code block, if possible.

        A link or block that no message could hold is cut, and each piece keeps its style.
        """
        before = bisect_left(self._units, (end, 0))
        first, last = self._units[before - 1] if before else (0, 0)
        if end < last <= limit:
            return last
        return first if start < first and end < last and self._fits(first, last) else end

    def _fits(self, start: int, end: int) -> bool:
        return self._outlet.fits(self._between(start, end))

    def _between(self, start: int, end: int) -> Part:
        first, last = bisect_right(self._starts, start) - 1, bisect_left(self._starts, end)
        placed = zip(self._starts[first:last], self._spans[first:last], strict=True)
        return Part(
            tuple(s._replace(text=s.text[max(start - at, 0) : end - at]) for at, s in placed)
        )
