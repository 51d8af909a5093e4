"""An operator's change to rows: its own permission, a confirmation, and an audit entry."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar
from urllib.parse import urlsplit

from django.contrib import messages
from django.contrib.admin.models import CHANGE, LogEntry
from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.contenttypes.models import ContentType
from django.core.exceptions import BadRequest
from django.db.models import Model, QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect, QueryDict
from django.urls import URLPattern
from django.utils.html import format_html_join
from django.utils.http import url_has_allowed_host_and_scheme
from django.utils.safestring import SafeString
from django.utils.translation import gettext

from chat_state.admin.base import ReadOnlyAdmin
from chat_state.exceptions import ChatStateError
from chat_state.stores.ids import is_digest


def audit(request: HttpRequest, model: type[Model], what: str, done: str) -> None:
    """The admin's "Recent actions" shows ``what`` alone, so that names the operation too.

    It has no object's id, since the admin would link to a row that is soon gone.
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
    rows: Callable[[], QuerySet[Any]]
    describe: Callable[[Any], str]
    perform: Callable[[Any], bool] | None
    """None if its page acts on all rows together."""
    applies: Callable[[Any], bool] = lambda row: True
    only_for: Any = ""
    """Says to which rows it applies."""
    version: Callable[[Any], str] = lambda row: ""
    """Changes whenever the row is no longer what the operator saw."""

    def target(self, row: Any) -> str:
        """Names the row, as the operator saw it, in a link or a form."""
        return f"{row.pk}.{self.version(row)}"


class OperableAdmin(ReadOnlyAdmin):
    change_form_template = "admin/chat_state/row.html"
    operations: ClassVar[tuple[Operation, ...]] = ()

    def get_urls(self) -> list[URLPattern]:
        own = [
            self.route(op.name, partial(self.operate, op), op.permission) for op in self.operations
        ]
        return own + super().get_urls()

    def get_list_display(self, request: HttpRequest) -> Any:
        def operations(row: Any) -> SafeString:
            return self.links(request, row, request.get_full_path())

        operations.short_description = ""  # type: ignore[attr-defined]
        return (*super().get_list_display(request), operations)

    def render_change_form(
        self, request: HttpRequest, context: Any, *args: Any, **kwargs: Any
    ) -> Any:
        back = f"{self.url('changelist')}?{request.GET.get('_changelist_filters', '')}"
        context["operations"] = self.links(request, context["original"], back)
        return super().render_change_form(request, context, *args, **kwargs)

    def links(self, request: HttpRequest, row: Any, back: str) -> SafeString:
        """The buttons that this user gets for this row. They lead ``back`` in the end."""
        offered = [
            (self.url(op.name, target=op.target(row), back=back), op.label)
            for op in self.operations
            if isinstance(row, op.rows().model) and self.may(request, op.permission)
            if op.applies(row)
        ]
        return format_html_join(" ", '<a class="button" href="{}">{}</a>', offered)

    def back(self, request: HttpRequest) -> str:
        """The page that the operator came from, with its filters."""
        back = request.GET.get("back", "")
        is_ours = back.startswith("/") and url_has_allowed_host_and_scheme(back, None)
        return back if is_ours else self.url("changelist")

    def listed_at(self, request: HttpRequest, address: str) -> Any:
        """The rows of the list at this address, from all its pages."""
        listing = copy(request)
        vars(listing)["GET"] = QueryDict(urlsplit(address).query)
        try:
            return self.get_changelist_instance(listing).queryset
        except IncorrectLookupParameters as error:
            raise BadRequest(gettext("The list's filters are wrong.")) from error

    def operate(self, op: Operation, request: HttpRequest) -> HttpResponse:
        """Ask, or on a POST act."""
        targets = set((request.POST if request.method == "POST" else request.GET).getlist("target"))
        ids = [id_ for target in targets if is_digest(id_ := target.partition(".")[0])]
        found = [row for row in op.rows().filter(pk__in=ids) if op.target(row) in targets]
        self._leave_alone(request, len(targets) - len(found))
        if request.method != "POST":
            return self.confirm(request, op, found, self.back(request))
        try:
            if rows := self._applicable(request, op, found):
                self.perform(request, op, rows)
        except ChatStateError as error:
            self.message_user(request, str(error), messages.ERROR)
        return HttpResponseRedirect(self.back(request))

    def confirm(
        self, request: HttpRequest, op: Operation, rows: list[Any], back: str
    ) -> HttpResponse:
        if not (rows := self._applicable(request, op, rows)):
            return HttpResponseRedirect(back)
        for row in rows:
            row.request = request
        return self.page(
            request,
            "confirm",
            title=op.label,
            warning=op.warning,
            lines=[op.describe(row) for row in rows],
            hidden=[("target", op.target(row)) for row in rows],
            action=self.url(op.name, back=back),
            back=back,
        )

    def perform(self, request: HttpRequest, op: Operation, rows: list[Any]) -> None:
        done = 0
        for row in rows:
            if op.perform and op.perform(row):
                done += 1
                audit(request, type(row), f"{op.label}: {row}", str(op.label))
        if done:
            message = gettext("%(operation)s: %(count)d done.")
            self.message_user(request, message % {"operation": op.label, "count": done})
        self._leave_alone(request, len(rows) - done)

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
