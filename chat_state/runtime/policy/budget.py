"""``Budget``: how much may be asked of models in a day."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import get_args

from chat_state.exceptions import InvalidValue
from chat_state.stores.arguments import options_of
from chat_state.stores.records import Level, UsageTotal

Dollars = Decimal | float | int
_MOST_DOLLARS = 10**6


@dataclass(frozen=True, kw_only=True)
class Budget:
    """A limit for each "user", "tenant" or "channel" and each UTC day.

    ``tokens`` counts input and output together. ``cost`` is in US dollars.
    """

    per: Level
    tokens: int | None = None
    cost: Dollars | None = None

    def __post_init__(self) -> None:
        with options_of("Budget"):
            if self.per not in get_args(Level):
                raise InvalidValue(f"per must be 'user', 'tenant' or 'channel', not {self.per!r}.")
            if self.tokens is None and self.cost is None:
                raise InvalidValue("It needs tokens, a cost, or both.")
            if self.tokens is not None and (type(self.tokens) is not int or self.tokens < 0):
                raise InvalidValue(f"tokens must be a whole number, not {self.tokens!r}.")
            if self.cost is not None:
                nanodollars(self.cost)

    def is_spent_by(self, totals: Sequence[UsageTotal]) -> bool:
        """Whether these stored totals together reach a limit."""
        tokens = sum(total.input_tokens + total.output_tokens for total in totals)
        return self.is_spent(in_dollars(sum(total.nanodollars for total in totals)), tokens)

    def is_spent(self, cost: Decimal, tokens: int) -> bool:
        """Whether this usage reaches the limit on tokens or the limit on cost."""
        if self.tokens is not None and tokens >= self.tokens:
            return True
        return self.cost is not None and cost >= in_dollars(nanodollars(self.cost))


def nanodollars(cost: object) -> int:
    """Convert dollars to whole nanodollars, so that no sum of costs is rounded."""
    is_number = isinstance(cost, Decimal | float | int) and not isinstance(cost, bool)
    dollars = Decimal(str(cost) if is_number else "NaN")
    if not (dollars.is_finite() and 0 <= dollars <= _MOST_DOLLARS):
        raise InvalidValue(f"cost must be a number of dollars up to a million, not {cost!r}.")
    return round(dollars * 10**9)


def in_dollars(count: int) -> Decimal:
    """Convert nanodollars to dollars."""
    return Decimal(count) / 10**9
