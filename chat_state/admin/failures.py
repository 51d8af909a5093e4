"""Retrying and discarding failed turns: one, a selection, or all that a list has on any page."""

from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from django.contrib import admin, messages
from django.db.models import QuerySet
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern
from django.utils.html import format_html
from django.utils.translation import gettext, ngettext
from django.utils.translation import gettext_lazy as _

from chat_state.admin import display, where
from chat_state.admin.batches import MAX_TURNS, Batch
from chat_state.admin.operations import OperableAdmin, Operation, audit
from chat_state.admin.stored import content
from chat_state.exceptions import ChatStateError
from chat_state.models import Turn

_LINES_SHOWN, _BATCHES_SHOWN = 10, 5


def describe(turn: Turn) -> str:
    return format_html(
        "{}: {}", display.text(turn.conversation), display.event(content(turn, "payload"))
    )


def _on_failed(name: str, label: Any, warning: Any, only_for: Any) -> Operation:
    return Operation(
        name=name,
        label=label,
        permission=f"{name}_turn",
        warning=warning,
        rows=lambda: Turn.objects.using(where.database()).order_by("arrival"),
        describe=describe,
        perform=None,
        applies=lambda turn: turn.status == "failed",
        only_for=only_for,
    )


RETRY = _on_failed(
    "retry",
    _("Retry"),
    _(
        "The handler runs again, without the steps that it completed. Each conversation's turns "
        "are queued in their order of arrival."
    ),
    _("Only a failed turn can be retried."),
)
RETRY_FRESH = replace(
    RETRY,
    name="retry_fresh",
    label=_("Retry fresh"),
    warning=_(
        "The handler runs again on the present state, not on the state that it read before. The "
        "steps that it completed are not repeated, but each set_state is."
    ),
)
DISCARD = _on_failed(
    "discard",
    _("Discard"),
    _("The turn is deleted, unanswered. Its message stays in the history, as cancelled."),
    _("Only a failed turn can be discarded."),
)


_ON_FAILED = (RETRY, RETRY_FRESH, DISCARD)


def _label(operation: str) -> Any:
    return next(op.label for op in _ON_FAILED if op.name == operation)


def _count(failed: QuerySet[Turn]) -> int:
    """It stops one past the most that a batch takes."""
    return failed.order_by().values("pk")[: MAX_TURNS + 1].count()


class FailuresAdmin(OperableAdmin):
    change_list_template = "admin/chat_state/turns.html"
    actions = ("retry", "retry_fresh", "discard")

    def has_retry_permission(self, request: HttpRequest) -> bool:
        return self.may(request, RETRY.permission)

    def has_discard_permission(self, request: HttpRequest) -> bool:
        return self.may(request, DISCARD.permission)

    @admin.action(description=_("Retry the selected failed turns"), permissions=["retry"])
    def retry(self, request: HttpRequest, turns: QuerySet[Turn]) -> HttpResponse:
        return self._confirm_selected(request, RETRY, turns)

    @admin.action(description=_("Retry them on the present state"), permissions=["retry"])
    def retry_fresh(self, request: HttpRequest, turns: QuerySet[Turn]) -> HttpResponse:
        return self._confirm_selected(request, RETRY_FRESH, turns)

    @admin.action(description=_("Discard the selected failed turns"), permissions=["discard"])
    def discard(self, request: HttpRequest, turns: QuerySet[Turn]) -> HttpResponse:
        return self._confirm_selected(request, DISCARD, turns)

    def get_urls(self) -> list[URLPattern]:
        return [self.route("batch", self._batch), *super().get_urls()]

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        response: Any = super().changelist_view(request, extra_context)
        if listing := (getattr(response, "context_data", None) or {}).get("cl"):
            count, back = _count(listing.queryset.filter(status="failed")), _first_page(request)
            response.context_data |= {
                "failed": f"{min(count, MAX_TURNS):,}{'+' * (count > MAX_TURNS)}" if count else "",
                "batches": [
                    (
                        self.url("batch", key=key),
                        _label(operation),
                        display.moment(datetime.fromtimestamp(at, UTC)),
                    )
                    for key, operation, at in reversed(Batch.recent()[-_BATCHES_SHOWN:])
                ],
                "for_all": [
                    (self.url(op.name, all=1, back=back), op.label)
                    for op in _ON_FAILED
                    if self.may(request, op.permission)
                ],
            }
        return response  # type: ignore[no-any-return]

    def operate(self, op: Operation, request: HttpRequest) -> HttpResponse:
        if op.perform or "all" not in request.GET:
            return super().operate(op, request)
        back = self.back(request)
        if request.method != "POST":
            return self._confirm_all(request, op, back)
        try:
            seen = self.listed_at(request, back).filter(
                status="failed", failed_at__lte=float(request.GET["all"])
            )
            rows = list(seen.order_by("arrival").values_list("scope", "prefix", "pk")[:MAX_TURNS])
            self._start(request, op, rows)
            what = ngettext(
                "%(operation)s: %(count)d turn", "%(operation)s: %(count)d turns", len(rows)
            ) % {
                "operation": op.label,
                "count": len(rows),
            }
            audit(request, Turn, what, str(op.label))
        except (ChatStateError, ValueError) as error:
            self.message_user(request, str(error), messages.ERROR)
        return HttpResponseRedirect(back)

    def perform(self, request: HttpRequest, op: Operation, rows: list[Any]) -> None:
        if op.perform:
            super().perform(request, op, rows)
            return
        self._start(request, op, [(turn.scope, turn.prefix, turn.pk) for turn in rows])
        for turn in rows:
            audit(request, Turn, f"{op.label}: {turn}", str(op.label))

    def _confirm_selected(
        self, request: HttpRequest, op: Operation, turns: QuerySet[Turn]
    ) -> HttpResponse:
        if request.POST.get("select_across") == "1":
            return self._confirm_all(request, op, _first_page(request))
        return self.confirm(request, op, list(turns), _first_page(request))

    def _confirm_all(self, request: HttpRequest, op: Operation, back: str) -> HttpResponse:
        """Turns that fail after this page is shown are not among those that it asks about."""
        now = where.store_of("chat_state").now()
        failed = self.listed_at(request, back).filter(status="failed")
        count = min(_count(failed), MAX_TURNS)
        return self.page(
            request,
            "confirm",
            title=ngettext(
                "%(operation)s %(count)s failed turn", "%(operation)s %(count)s failed turns", count
            )
            % {"operation": op.label, "count": f"{count:,}"},
            warning=op.warning,
            lines=[*map(describe, failed[:_LINES_SHOWN])],
            more=max(0, count - _LINES_SHOWN),
            action=self.url(op.name, all=now, back=back),
            back=back,
        )

    def _start(self, request: HttpRequest, op: Operation, rows: list[tuple[str, str, str]]) -> None:
        key, batch = Batch.start(op.name, rows)
        progress = batch.progress()
        said = ", ".join(f"{count:,} {label}" for label, count in batch.report(progress))
        text = format_html(
            '{}: {}. <a href="{}">{}</a>',
            op.label,
            said or gettext("nothing was left to do"),
            self.url("batch", key=key),
            gettext("Follow its progress"),
        )
        is_bad = progress["failed again"] or progress["put off"]
        is_over = progress.keys() <= {"ended"}
        level = messages.WARNING if is_bad else messages.SUCCESS if is_over else messages.INFO
        self.message_user(request, text, level)

    def _batch(self, request: HttpRequest) -> HttpResponse:
        if (batch := Batch.find(request.GET.get("key", ""))) is None:
            raise Http404(gettext("No such batch is kept."))
        progress = batch.progress()
        return self.page(
            request,
            "batch",
            title=_label(batch.operation),
            total=len(batch.ids),
            report=batch.report(progress),
            is_going_on=not progress.keys() <= {"ended", "discarded", "failed again"},
            untouched=progress["untouched"],
            failed_list=self.url("changelist", status="failed"),
        )


def _first_page(request: HttpRequest) -> str:
    """The list with its filters. A later page may be empty once its turns are gone."""
    query = request.GET.copy()
    query.pop("p", None)
    return f"{request.path}?{query.urlencode()}"
