"""An operator's change to a row: its own permission, a confirmation, and an audit entry."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from django.contrib import messages
from django.contrib.admin.models import CHANGE, LogEntry
from django.contrib.contenttypes.models import ContentType
from django.db.models import Model, QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern
from django.utils.html import format_html_join
from django.utils.safestring import SafeString
from django.utils.translation import gettext

from chat_state.admin.base import ReadOnlyAdmin
from chat_state.exceptions import ChatStateError
from chat_state.stores.ids import is_digest


def audit(request: HttpRequest, model: type[Model], id_: str | None, what: str, done: str) -> None:
    LogEntry.objects.create(
        user_id=request.user.pk or 0,
        content_type=ContentType.objects.get_for_model(model),
        object_id=id_,
        object_repr=what,
        action_flag=CHANGE,
        change_message=done,
    )


@dataclass(frozen=True)
class Operation:
    """One button: where it is offered, what it warns of, and what it does."""

    name: str
    label: Any
    permission: str
    warning: Any
    rows: Callable[[], QuerySet[Any]]
    describe: Callable[[Any], str]
    perform: Callable[[Any], bool]
    applies: Callable[[Any], bool] = lambda row: True
    version: Callable[[Any], str] = lambda row: ""
    """Changes whenever the row is no longer what the operator saw."""

    def target(self, row: Any) -> str:
        """Names the row, as the operator saw it, in a link or a form."""
        return f"{row.pk}.{self.version(row)}"


class OperableAdmin(ReadOnlyAdmin):
    """A read-only page whose rows have ``operations``."""

    operations: ClassVar[tuple[Operation, ...]] = ()

    def get_urls(self) -> list[URLPattern]:
        own = [
            self.route(op.name, partial(self._view, op), op.permission) for op in self.operations
        ]
        return own + super().get_urls()

    def get_list_display(self, request: HttpRequest) -> Any:
        def operations(row: Any) -> SafeString:
            return self.links(request, row)

        operations.short_description = ""  # type: ignore[attr-defined]
        return (*super().get_list_display(request), operations)

    def links(self, request: HttpRequest, row: Any) -> SafeString:
        """The buttons that this user gets for this row."""
        offered = [
            (self.url(op.name, target=op.target(row)), op.label)
            for op in self.operations
            if isinstance(row, op.rows().model) and self.may(request, op.permission)
            if op.applies(row)
        ]
        return format_html_join(" ", '<a class="button" href="{}">{}</a>', offered)

    def confirm(self, request: HttpRequest, op: Operation, rows: list[Any]) -> HttpResponse:
        """The page that asks before an operation."""
        if not rows:
            self._tell(request, op, done=0, asked=1)
            return HttpResponseRedirect(self.url("changelist"))
        return self.page(
            request,
            "confirm",
            title=op.label,
            warning=op.warning,
            lines=[op.describe(row) for row in rows],
            hidden=[("target", op.target(row)) for row in rows],
            action=self.url(op.name),
            back=self.url("changelist"),
        )

    def _view(self, op: Operation, request: HttpRequest) -> HttpResponse:
        targets = set((request.POST if request.method == "POST" else request.GET).getlist("target"))
        ids = [id_ for target in targets if is_digest(id_ := target.partition(".")[0])]
        found = op.rows().filter(pk__in=ids)
        rows = [row for row in found if op.target(row) in targets and op.applies(row)]
        if request.method != "POST":
            return self.confirm(request, op, rows)
        done = 0
        try:
            for row in rows:
                if op.perform(row):
                    done += 1
                    audit(request, type(row), row.pk, str(row), str(op.label))
            self._tell(request, op, done, len(targets))
        except ChatStateError as error:
            self.message_user(request, str(error), messages.ERROR)
        return HttpResponseRedirect(self.url("changelist"))

    def _tell(self, request: HttpRequest, op: Operation, done: int, asked: int) -> None:
        if done:
            message = gettext("%(operation)s: %(count)d done.")
            self.message_user(request, message % {"operation": op.label, "count": done})
        if done < asked:
            message = gettext("Left alone, having changed since you looked: %(count)d.")
            self.message_user(request, message % {"count": asked - done}, messages.WARNING)
