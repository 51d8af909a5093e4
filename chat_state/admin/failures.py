"""Retrying and discarding failed turns: one, a selection, or all that a list has on any page."""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from typing import Any
from urllib.parse import urlsplit

from django.contrib import messages
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect, QueryDict
from django.urls import URLPattern
from django.utils.html import format_html
from django.utils.translation import gettext, ngettext
from django.utils.translation import gettext_lazy as _

from chat_state.admin import display
from chat_state.admin.batches import MAX_TURNS, Batch
from chat_state.admin.lists import address
from chat_state.admin.operations import OperableAdmin, Operation, audit
from chat_state.admin.search import DEPTH, Search
from chat_state.admin.sources import Source, sources_of
from chat_state.admin.turn_rows import TurnRow, describe, find_turns
from chat_state.exceptions import ChatStateError, StoreUnavailable

_LINES_SHOWN, _BATCHES_SHOWN = 10, 5


def _on_failed(name: str, label: Any, warning: Any, only_for: Any) -> Operation:
    return Operation(
        name=name,
        label=label,
        permission=f"{name}_turn",
        warning=warning,
        find=find_turns,
        describe=describe,
        perform=None,
        applies=lambda row: row.record.status == "failed",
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


class FailuresAdmin(OperableAdmin):
    template = "turns"

    def failed(self, search: Search) -> Iterable[TurnRow]:
        """The failed ones among the list's ``rows``."""
        raise NotImplementedError

    def get_urls(self) -> list[URLPattern]:
        return [self.route("batch", self._batch), *super().get_urls()]

    def checkbox(self, request: HttpRequest, row: TurnRow) -> str:
        if not (RETRY.applies(row) and self._offered(request)):
            return ""
        box = '<input type="checkbox" form="selected" name="target" value="{}" aria-label="{}">'
        return format_html(box, RETRY.target(row), gettext("Select"))

    def context(self, search: Search, rows: list[Any]) -> dict[str, Any]:
        count = sum(1 for _ in islice(self.failed(search), DEPTH))
        # A later page may be empty once its turns are gone.
        back, offered = address(search.request, p=None), self._offered(search.request)
        may_be_more = count == DEPTH or search.is_cut
        try:
            batches = Batch.recent()[-_BATCHES_SHOWN:]
        except StoreUnavailable:
            batches = []
        return {
            "failed": count and f"{count:,}{'+' * may_be_more}",
            "batches": [
                (self.url("batch", key=key), _label(operation), display.moment(at))
                for key, operation, at in reversed(batches)
            ],
            "for_all": [(self.url(op.name, all=1, back=back), op.label) for op in offered],
            "for_selected": any(map(RETRY.applies, rows))
            and [(self.url(op.name), op.label) for op in offered],
            "back": back,
        }

    def operate(self, op: Operation, request: HttpRequest) -> HttpResponse:
        if op.perform or "all" not in request.GET:
            return super().operate(op, request)
        back = self.back(request)
        if request.method != "POST":
            return self._confirm_all(request, op, back)
        try:
            asked_at = float(request.GET["all"])
            seen = (r for r in self._all(request, back) if (r.record.failed_at or 0) <= asked_at)
            turns = [(row.source, row.record.id) for row in islice(seen, MAX_TURNS)]
            self._start(request, op, turns)
            what = ngettext(
                "%(operation)s: %(count)d turn", "%(operation)s: %(count)d turns", len(turns)
            ) % {"operation": op.label, "count": len(turns)}
            audit(request, self.model, what, str(op.label))
        except (ChatStateError, ValueError) as error:
            self.message_user(request, str(error), messages.ERROR)
        return HttpResponseRedirect(back)

    def perform(self, request: HttpRequest, op: Operation, rows: list[Any]) -> None:
        if op.perform:
            super().perform(request, op, rows)
        else:
            self._start(request, op, [(row.source, row.record.id) for row in rows])
            self.audit_each(request, op, rows)

    def _offered(self, request: HttpRequest) -> list[Operation]:
        return [op for op in _ON_FAILED if self.may(request, op.permission)]

    def _all(self, request: HttpRequest, list_address: str) -> Iterable[TurnRow]:
        """The failed turns of the list at this address, from all its pages."""
        search = Search(request, QueryDict(urlsplit(list_address).query), math.inf)
        if not (search["channel"] and search.sources):
            sources_of(
                request
            ).require_all()  # Or a store could be in the action but not its preview.
        return self.failed(search)

    def _confirm_all(self, request: HttpRequest, op: Operation, back: str) -> HttpResponse:
        """The confirmation page for all failed turns.

        Turns that fail after it is shown are left out.
        """
        lines, count, latest = list[str](), 0, 0.0
        for count, row in enumerate(islice(self._all(request, back), MAX_TURNS), 1):
            lines += [describe(request, row)] if count <= _LINES_SHOWN else []
            latest = max(latest, row.record.failed_at or 0)
        return self.page(
            request,
            "confirm",
            title=ngettext(
                "%(operation)s %(count)s failed turn", "%(operation)s %(count)s failed turns", count
            )
            % {"operation": op.label, "count": f"{count:,}"},
            warning=op.warning,
            lines=lines,
            more=max(0, count - _LINES_SHOWN),
            action=self.url(op.name, all=latest, back=back),
            back=back,
        )

    def _start(self, request: HttpRequest, op: Operation, turns: list[tuple[Source, str]]) -> None:
        batch = Batch.start(op.name, turns)
        progress = batch.progress(sources_of(request))
        said = ", ".join(f"{count:,} {label}" for label, count in batch.report(progress))
        text = format_html(
            '{}: {}. <a href="{}">{}</a>',
            op.label,
            said or gettext("nothing was left to do"),
            self.url("batch", key=batch.key),
            gettext("Follow its progress"),
        )
        is_bad = progress["failed again"] or progress["put off"]
        is_over = progress.keys() <= {"ended"}
        level = messages.WARNING if is_bad else messages.SUCCESS if is_over else messages.INFO
        self.message_user(request, text, level)

    def _batch(self, request: HttpRequest) -> HttpResponse:
        if (batch := Batch.find(request.GET.get("key", ""))) is None:
            raise Http404(gettext("No such batch is kept."))
        progress = batch.progress(sources_of(request))
        return self.page(
            request,
            "batch",
            title=_label(batch.operation),
            total=progress.total(),
            report=batch.report(progress),
            is_going_on=not progress.keys() <= {"ended", "discarded", "failed again"},
            untouched=progress["untouched"],
            failed_list=self.url("changelist", status="failed"),
        )
