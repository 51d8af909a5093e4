"""``channel.usage``: adds up the daily totals."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import Any, Literal, get_args

from django.utils.timezone import is_naive, make_aware

from chat_state.exceptions import InvalidValue
from chat_state.runtime.events.fields import optional_identifier
from chat_state.runtime.policy.budget import in_dollars
from chat_state.runtime.setup import Setup
from chat_state.stores.chat.usage import DAY, SUMS, Spender
from chat_state.stores.records import Level, UsageTotal

Grouping = Literal["day", "model", "user", "tenant"]


@dataclass(frozen=True, kw_only=True)
class UsageRow:
    """The totals of some requests to models. The last four fields are set only if in ``by``."""

    requests: int
    input_tokens: int
    """Includes the ``cached_tokens``."""
    cached_tokens: int
    output_tokens: int
    cost: Decimal | None
    """In US dollars, of the requests that have a price. None if they all lack one."""
    estimated: int
    """How many of the requests were cut short, so that their tokens are an estimate."""
    unpriced: int
    day: date | None = None
    model: str | None = None
    user_id: str | None = None
    tenant: str | None = None


def read(
    setup: Setup,
    user_id: str | None,
    tenant: str | None,
    since: date | None,
    until: date | None,
    by: Grouping | Iterable[Grouping],
) -> list[UsageRow]:
    names = [by] if isinstance(by, str) else [*by]
    if unknown := [name for name in names if name not in get_args(Grouping)]:
        raise InvalidValue(f"by takes 'day', 'model', 'user' and 'tenant', not {unknown[0]!r}.")
    user_id, tenant = optional_identifier(user_id, "user_id"), optional_identifier(tenant, "tenant")
    within: Level = "user" if user_id else "tenant" if tenant else "channel"
    needs_tenants = tenant or "tenant" in names
    level: Level = "user" if "user" in names else "tenant" if needs_tenants else "channel"
    days = _day_of(since, "since"), _day_of(until, "until")
    spender = Spender(setup.scope, tenant or "", user_id or "")
    sums: dict[tuple[Any, ...], list[int]] = {} if names else {(): [0] * len(SUMS)}
    fields = ["user_id" if name == "user" else name for name in names]
    for total in setup.storage.usage.between(spender, within, level, *days):
        if tenant in (None, total.tenant):
            own = sums.setdefault(tuple(getattr(total, name) for name in fields), [0] * len(SUMS))
            own[:] = (old + getattr(total, name) for old, name in zip(own, SUMS, strict=True))
    return [_row(dict(zip(fields, key, strict=True)), sums[key]) for key in sorted(sums)]


def of_total(total: UsageTotal) -> UsageRow:
    group = {name: getattr(total, name) for name in ("day", "model", "user_id", "tenant")}
    return _row(group, [getattr(total, name) for name in SUMS])


def _row(group: dict[str, Any], sums: list[int]) -> UsageRow:
    numbers: dict[str, Any] = dict(zip(SUMS, map(int, sums), strict=True))
    cost = in_dollars(numbers.pop("nanodollars"))
    has_cost = not numbers["requests"] or numbers["unpriced"] < numbers["requests"]
    if "day" in group:
        group["day"] = datetime.fromtimestamp(group["day"], UTC).date()
    named: dict[str, Any] = {name: value or None for name, value in group.items()}
    return UsageRow(**numbers, cost=cost if has_cost else None, **named)


def _day_of(moment: date | None, name: str) -> float | None:
    """Return the Unix time at which the UTC day of ``moment`` began.

    As an ``until``, midnight counts as the end of the day before.
    """
    if moment is None:
        return None
    if not isinstance(moment, date):
        raise InvalidValue(f"{name} must be a date or a datetime, not {type(moment).__name__}.")
    if not isinstance(moment, datetime):
        return datetime.combine(moment, time(), UTC).timestamp()
    seconds = (make_aware(moment) if is_naive(moment) else moment).timestamp()
    seconds -= 0.001 * (name == "until")
    return seconds - seconds % DAY
