"""An operator's change to rows: its own permission, a confirmation, and an audit entry."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from django.contrib import messages
from django.contrib.admin.models import CHANGE, LogEntry
from django.contrib.contenttypes.models import ContentType
from django.db.models import Model
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern
from django.utils.html import format_html_join
from django.utils.http import url_has_allowed_host_and_scheme
from django.utils.safestring import SafeString
from django.utils.translation import gettext

from chat_state.admin.lists import ListAdmin
from chat_state.exceptions import ChatStateError
from chat_state.stores.ids import is_digest


def audit(request: HttpRequest, model: type[Model], what: str, done: str) -> None:
    """Log an operation. "Recent actions" shows ``what`` alone, so that names the operation too.

    The entry has no object id, since the admin would link to a row that is soon gone.
    """
    LogEntry.objects.create(
        user_id=request.user.pk or 0,
        content_type=ContentType.objects.get_for_model(model),
        object_repr=what,
        action_flag=CHANGE,
        change_message=done,
    )


@dataclass(frozen=True, kw_only=True)
class Operation:
    """One button: where it is offered, what it warns of, and what it does."""

    name: str
    label: Any
    permission: str
    warning: Any
    find: Callable[[HttpRequest, list[str]], list[Any]]
    """Finds the stored rows that have these ids."""
    describe: Callable[[HttpRequest, Any], str]
    perform: Callable[[Any], bool] | None
    """Acts on one row, and says whether it did. None if the page acts on all rows together."""
    applies: Callable[[Any], bool] = lambda row: True
    only_for: Any = ""
    """The message that says to which rows the operation applies."""
    id_of: Callable[[Any], str] = lambda row: row.record.id
    version: Callable[[Any], str] = lambda row: ""
    """Changes whenever the row is no longer what the operator saw."""

    def target(self, row: Any) -> str:
        """Names the row, as the operator saw it, in a link or a form."""
        return f"{self.id_of(row)}.{self.version(row)}"


class OperableAdmin(ListAdmin):
    operations: ClassVar[tuple[Operation, ...]] = ()

    def get_urls(self) -> list[URLPattern]:
        own = [
            self.route(op.name, partial(self.operate, op), op.permission) for op in self.operations
        ]
        return own + super().get_urls()

    def links(self, request: HttpRequest, row: Any, back: str, *only: Operation) -> SafeString:
        """The buttons that this user gets for this row. They lead ``back`` in the end."""
        offered = [
            (self.url(op.name, target=op.target(row), back=back), op.label)
            for op in only or self.operations
            if self.may(request, op.permission) and op.applies(row)
        ]
        return format_html_join(" ", '<a class="button" href="{}">{}</a>', offered)

    def back(self, request: HttpRequest) -> str:
        """The page that the operator came from, with its filters."""
        back = request.GET.get("back", "")
        is_ours = back.startswith("/") and url_has_allowed_host_and_scheme(back, None)
        return back if is_ours else self.url("changelist")

    def operate(self, op: Operation, request: HttpRequest) -> HttpResponse:
        """Show the confirmation page, or on a POST perform the operation."""
        targets = (request.POST if request.method == "POST" else request.GET).getlist("target")
        ids = dict.fromkeys(target.partition(".")[0] for target in targets)
        found = [r for r in op.find(request, [*filter(is_digest, ids)]) if op.target(r) in targets]
        if not targets:
            self.message_user(request, gettext("Nothing was selected."), messages.WARNING)
        self._leave_alone(request, len(ids) - len(found))
        rows, back = self._applicable(request, op, found), self.back(request)
        if rows and request.method != "POST":
            return self.page(
                request,
                "confirm",
                title=op.label,
                warning=op.warning,
                lines=[op.describe(request, row) for row in rows],
                hidden=[("target", op.target(row)) for row in rows],
                action=self.url(op.name, back=back),
                back=back,
            )
        try:
            if rows:
                self.perform(request, op, rows)
        except ChatStateError as error:
            self.message_user(request, str(error), messages.ERROR)
        return HttpResponseRedirect(back)

    def perform(self, request: HttpRequest, op: Operation, rows: list[Any]) -> None:
        done = [row for row in rows if op.perform and op.perform(row)]
        self.audit_each(request, op, done)
        if done:
            message = gettext("%(operation)s: %(count)d done.")
            self.message_user(request, message % {"operation": op.label, "count": len(done)})
        self._leave_alone(request, len(rows) - len(done))

    def audit_each(self, request: HttpRequest, op: Operation, rows: list[Any]) -> None:
        for row in rows:
            what = f"{op.label}: {self.opts.verbose_name} {op.id_of(row)[:12]}"
            audit(request, self.model, what, str(op.label))

    def _applicable(self, request: HttpRequest, op: Operation, rows: list[Any]) -> list[Any]:
        fitting = [row for row in rows if op.applies(row)]
        if left := len(rows) - len(fitting):
            message = gettext("%(reason)s Left alone: %(count)d.")
            self.message_user(
                request, message % {"reason": op.only_for, "count": left}, messages.WARNING
            )
        return fitting

    def _leave_alone(self, request: HttpRequest, count: int) -> None:
        if count:
            message = gettext("Left alone, having changed since you looked: %(count)d.")
            self.message_user(request, message % {"count": count}, messages.WARNING)
