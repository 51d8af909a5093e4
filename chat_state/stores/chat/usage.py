"""Daily totals of model usage.

A request adds to its channel, tenant and user, so each is one read.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from chat_state.stores.arguments import MAX_COUNT
from chat_state.stores.backend import (
    BATCH,
    ID,
    Add,
    Backend,
    Delete,
    FromNow,
    Guard,
    Has,
    Lacks,
    Put,
    Range,
    Refused,
)
from chat_state.stores.chat.upkeep import delete_older
from chat_state.stores.ids import digest
from chat_state.stores.kinds import FINISHED_EVENT, TURN, USAGE
from chat_state.stores.records import FinishedEvent, Level, Scope, Turn, UsageTotal
from chat_state.stores.schema import Where

DAY = 86400.0
SUMS = (
    *("requests", "estimated", "unpriced"),
    *("input_tokens", "cached_tokens", "output_tokens", "nanodollars"),
)
_LEVELS: tuple[Level, ...] = ("channel", "tenant", "user")
# How long an erasure is remembered, for the requests that were under way.
_ERASURE_TTL = 3600.0


class Spender(NamedTuple):
    """Whom requests are counted for. The strings are empty for no user and for no tenant."""

    scope: Scope
    tenant: str = ""
    user_id: str = ""
    is_erased: bool = False

    @property
    def tenant_ref(self) -> str:
        return self.scope.tenant_ref(self.tenant)

    @property
    def user_ref(self) -> str:
        nobody = "erased users" if self.is_erased else "no user"
        return self.scope.user_ref(self.user_id or None) or digest(self.scope.id, nobody)

    def erased(self) -> "Spender":
        return self._replace(user_id="", is_erased=True)


class Receipt(NamedTuple):
    """Marks a request as counted. Until it expires, no other request with this id is counted."""

    id: str
    ttl: float


class UsageStorage:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def add(
        self,
        by: Spender,
        request: UsageTotal,
        receipt: Receipt,
        turn: Turn | None,
        ttl: float | None,
    ) -> None:
        """Add a request to its three totals, once per receipt.

        This needs no lease, as a stopped turn has paid too, and brings back no erased user.
        """

        def is_settled(by: Spender, *guards: Guard) -> bool:
            puts = (_adding(by, level, request, ttl) for level in _LEVELS)
            row = FINISHED_EVENT.row(FinishedEvent(receipt.id, 0))
            is_new = Lacks(FINISHED_EVENT, receipt.id)
            noted = Add(FINISHED_EVENT, row, {"expires_at": receipt.ttl})
            outcome = self._backend.write([*guards, is_new], [noted, *puts])
            return not isinstance(outcome, Refused) or outcome.guard == is_new

        if turn is None:
            is_settled(by)
            return
        erased_earlier: Where = (("expires_at", "<=", turn.arrival + _ERASURE_TTL),)
        signs_of_no_erasure = (
            Has(TURN, turn.id),
            Lacks(FINISHED_EVENT, _erasure_id(by)),
            Has(FINISHED_EVENT, _erasure_id(by), erased_earlier),
        )
        if not any(is_settled(by, guard) for guard in signs_of_no_erasure):
            is_settled(by.erased())

    def today(self, by: Spender, levels: Sequence[Level]) -> list[list[UsageTotal]]:
        """Today's totals for each level, in one read."""
        queries = [_totals(by, level, level)._replace(start=FromNow(-DAY)) for level in levels]
        now, found = self._backend.read(queries)
        return [[t for t in map(USAGE.load, rows) if t.day > now - DAY] for rows in found]

    def between(
        self, by: Spender, within: Level, level: Level, first: float | None, last: float | None
    ) -> Iterator[UsageTotal]:
        """The totals of one level ``within`` the spender's channel, tenant or user, by day."""
        query = _totals(by, within, level)._replace(start=first, stop=last, limit=BATCH)
        return (USAGE.load(row) for page in self._backend.pages(query) for row in page)

    def sweep_older(
        self, scope: Scope, max_age: float, batch_size: int, dry_run: bool
    ) -> Iterator[int]:
        """Delete the totals of the days that ended over ``max_age`` ago."""
        for level in _LEVELS:
            group, stop = (scope.id, level), FromNow(-max_age - DAY)
            old = Range(USAGE["level"], group, ID, batch_size, stop=stop)
            yield from delete_older(self._backend, old, dry_run)

    def note_erasure(self, by: Spender) -> None:
        """Keep requests under way from bringing the user back.

        Call this before erasing their turns.
        """
        row = FINISHED_EVENT.row(FinishedEvent(_erasure_id(by), 0))
        self._backend.apply(Put(FINISHED_EVENT, row, {"expires_at": _ERASURE_TTL}))

    def forget_user(self, by: Spender) -> None:
        """Move a user's numbers to the totals of all erased users."""
        while totals := [*self.between(by, "user", "user", None, None)]:
            now = self._backend.read([]).clock
            for total in totals:
                nobody = by.erased()._replace(tenant=total.tenant)
                ttl = total.expires_at and max(total.expires_at - now, 0)
                as_read = Has(USAGE, total.id, (("requests", "=", total.requests),))
                moved = [Delete(USAGE, [total.id]), _adding(nobody, "user", total, ttl)]
                self._backend.write([as_read], moved)  # type: ignore[arg-type]


def _erasure_id(by: Spender) -> str:
    return digest(by.user_ref, "erased")


def _totals(by: Spender, within: Level, level: Level) -> Range:
    index, *group = {
        "channel": ("level", by.scope.id, level),
        "tenant": ("tenant", by.tenant_ref, level),
        "user": ("user", by.user_ref),
    }[within]
    return Range(USAGE[index], tuple(group), USAGE.fields, MAX_COUNT)


def _adding(by: Spender, level: Level, numbers: UsageTotal, ttl: float | None) -> Put:
    tenant = ("", "") if level == "channel" else (by.tenant, by.tenant_ref)
    user = (by.user_id, by.user_ref) if level == "user" else ("", "")
    id_ = digest(by.scope.id, "usage", tenant[1], user[1], f"{numbers.day:.0f}", numbers.model)
    total = UsageTotal(id_, by.scope.id, level, numbers.day, numbers.model, *tenant, *user)
    row = USAGE.row(total, **{name: getattr(numbers, name) for name in SUMS})
    return Put(USAGE, row, {"expires_at": ttl}, adds=SUMS)
