"""The page of model usage, on any store: by day as a chart, and by model, tenant or user."""

from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from heapq import nlargest
from typing import Any

from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from chat_state import Budget, Channel
from chat_state.admin import display
from chat_state.admin.base import OneChannelAdmin
from chat_state.models import Usage
from chat_state.runtime.usage import Grouping, UsageRow
from chat_state.stores.chat.usage import Spender

_SPANS = (1, 7, 30, 90)
_GROUPINGS: dict[Grouping, Any] = {
    "model": _("model"),
    "day": _("day"),
    "tenant": _("tenant"),
    "user": _("user"),
}
# Whom a budget is for, and who spends it if there is no user or tenant.
_LEVELS = {
    "user": (_("each user"), _("people with no user")),
    "tenant": (_("each tenant"), _("people with no tenant")),
    "channel": (_("the channel"), _("everyone")),
}
_NAMES_SHOWN = 10
_ROWS_SHOWN = 100


@admin.register(Usage)
class UsageAdmin(OneChannelAdmin):
    def main_page(self, request: HttpRequest) -> HttpResponse:
        channel, asked = self.channel(request), request.GET
        span = next((each for each in _SPANS if str(each) == asked.get("days")), 30)
        by: Grouping = next((name for name in _GROUPINGS if name == asked.get("by")), "model")
        choices = {"spans": _SPANS, "span": span, "groupings": _GROUPINGS.items(), "by": by}
        context = {"title": gettext("Usage"), **choices}
        if channel is None:
            return self.page(request, "usage", **context)
        today = datetime.fromtimestamp(channel.store.now(), UTC).date()
        days = [today - timedelta(days=back) for back in reversed(range(span))]
        whose: dict[str, Any] = {
            name: asked.get(name, "").strip()[:400] or None for name in ("user_id", "tenant")
        }
        [total], by_day, grouped = (
            channel.usage(since=days[0], by=each, **whose) for each in ((), ("day",), (by,))
        )
        largest = grouped[::-1] if by == "day" else nlargest(_ROWS_SHOWN, grouped, key=_size)
        rows = [(self._name(request, row, by), row) for row in largest]
        return self.page(
            request,
            "usage",
            **context,
            **whose,
            heading=_GROUPINGS[by],
            rows=[*rows, (gettext("All"), total)],
            more=len(grouped) - len(rows),
            chart=_chart(days, by_day, in_dollars=bool(total.cost)),
            budgets=[
                self._budget(request, channel, each, today) for each in channel.setup.rules.budgets
            ],
        )

    def _budget(
        self, request: HttpRequest, channel: Channel[Any], budget: Budget, today: date
    ) -> dict[str, Any]:
        """A budget's limits, and who has spent it today."""
        by = None if budget.per == "channel" else budget.per
        rows = channel.usage(since=today, by=by) if by else []
        named = (row for row in rows if row.user_id or row.tenant)
        spent = [row for row in named if budget.is_spent(*_size(row))]
        names = [
            self._name(request, row, by) for row in nlargest(_NAMES_SHOWN, spent, key=_size) if by
        ]
        [shared] = channel.setup.storage.usage.today(Spender(channel.scope), [budget.per])
        if budget.is_spent_by(shared):
            names.append(_LEVELS[budget.per][1])
        more = max(0, len(spent) - _NAMES_SHOWN)
        return {"limits": budget, "per": _LEVELS[budget.per][0], "names": names, "more": more}

    def _name(self, request: HttpRequest, row: UsageRow, by: Grouping) -> object:
        if by == "user":
            return display.user_link(self.admin_site, request, row.user_id)
        return row.day if by == "day" else display.text(getattr(row, by) or "-")


def _size(row: UsageRow) -> tuple[Decimal, int]:
    return row.cost or Decimal(), row.input_tokens + row.output_tokens


def _chart(days: list[date], rows: list[UsageRow], *, in_dollars: bool) -> dict[str, Any]:
    """The bar chart of each day's cost, or of its tokens if nothing has a price."""
    values = {row.day: _size(row)[0] if in_dollars else Decimal(_size(row)[1]) for row in rows}
    highest = max(values.values(), default=0)

    def label(value: Decimal | int) -> str:
        return f"${value:,.4f}" if in_dollars else gettext("%s tokens") % f"{value:,}"

    bars = [
        (day, label(value), f"{100 * value / (highest or 1):.1f}")
        for day in days
        for value in [values.get(day, 0)]
    ]
    return {"bars": bars, "highest": label(highest), "first": days[0], "last": days[-1]}
