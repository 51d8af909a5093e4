"""A list with a search, filters and pages, and the page of one of its rows."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, ClassVar, NamedTuple

from django.contrib import messages
from django.core.exceptions import BadRequest
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern
from django.utils.html import format_html
from django.utils.text import capfirst
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from chat_state.admin import display
from chat_state.admin.base import PagesAdmin
from chat_state.admin.search import DEPTH, PER_PAGE, Search
from chat_state.admin.sources import sources_of
from chat_state.stores.records import Conversation

_LAST_PAGE, _MOST_DEPTH = 1000, 1000 * DEPTH


class Filter(NamedTuple):
    name: str
    label: Any
    choices: Mapping[str, Any] | None = None
    """None for a box to type in."""
    input_type: str = "text"


CHANNEL = Filter("channel", _("channel"))
CONVERSATION = Filter("conversation", _("conversation"))


class ListAdmin(PagesAdmin):
    template = "list"
    headings: ClassVar[tuple[Any, ...]] = ()
    filters: ClassVar[tuple[Filter, ...]] = ()
    search_hint: Any = ""

    def rows(self, search: Search) -> Iterable[Any]:
        """All that the list has, on all its pages. Only as many are read as are needed."""
        raise NotImplementedError

    def cells(self, request: HttpRequest, rows: list[Any]) -> Iterable[list[object]]:
        """One list for each row of a page, in the order of ``headings``."""
        raise NotImplementedError

    def context(self, search: Search, rows: list[Any]) -> dict[str, Any]:
        """What the list's own template needs."""
        return {}

    def main_page(self, request: HttpRequest) -> HttpResponse:
        number = _number(request, "p", 1, _LAST_PAGE)
        depth = _number(request, "depth", DEPTH, _MOST_DEPTH)
        search, start = Search(request, request.GET, depth), (number - 1) * PER_PAGE
        rows = [*islice(self.rows(search), start, start + PER_PAGE + 1)]
        shown = rows[:PER_PAGE]
        channels = {each.scope.channel: each.scope.channel for each in sources_of(request)}
        filters = [f._replace(choices=channels) if f is CHANNEL else f for f in self.filters]
        context = {
            "title": capfirst(self.opts.verbose_name_plural),
            "outages": sources_of(request).outages,
            "term": search.term,
            "search_hint": self.search_hint,
            "filters": [(each, search[each.name]) for each in filters],
            "headings": self.headings,
            "rows": [*self.cells(request, shown)],
            "previous": number > 1 and address(request, p=number - 1),
            "next": len(rows) > PER_PAGE and address(request, p=number + 1),
        } | self.context(search, shown)
        further = depth < _MOST_DEPTH and address(request, depth=min(10 * depth, _MOST_DEPTH))
        return self.page(request, self.template, is_cut=search.is_cut, further=further, **context)

    def conversation_cell(self, request: HttpRequest, where: Conversation) -> str:
        link = display.conversation_link(self.admin_site, request, where)
        return display.with_note(link, display.text(where.channel))


class RowPagesAdmin(ListAdmin):
    """A list in which each row has a page of its own."""

    def row_page(self, request: HttpRequest, id_: str) -> HttpResponse | None:
        """The page of one row. None if no such row is stored."""
        raise NotImplementedError

    def get_urls(self) -> list[URLPattern]:
        return [*super().get_urls(), self.route("change", self._row, address="<path:id_>/change/")]

    def row_link(self, id_: str, label: object) -> str:
        return format_html('<a href="{}">{}</a>', self.url("change", id_), label)

    def details(
        self, request: HttpRequest, fields: Mapping[str, object], buttons: str = ""
    ) -> HttpResponse:
        title = capfirst(self.opts.verbose_name)
        return self.page(request, "row", title=title, fields=fields, buttons=buttons)

    def gone(self, request: HttpRequest) -> HttpResponse:
        said = gettext("No such %s is stored. It may have ended, expired or been erased.")
        self.message_user(request, said % self.opts.verbose_name, messages.WARNING)
        return HttpResponseRedirect(self.url("changelist"))

    def _row(self, request: HttpRequest, id_: str) -> HttpResponse:
        if request.method == "POST":
            return HttpResponse(status=403)
        return self.row_page(request, id_) or self.gone(request)


def address(request: HttpRequest, **changes: object) -> str:
    """This page's URL with other parameters. None removes a parameter."""
    query = request.GET.copy()
    for name, value in changes.items():
        query.setlist(name, [] if value is None else [str(value)])
    return f"{request.path}?{query.urlencode()}"


def _number(request: HttpRequest, name: str, least: int, most: int) -> int:
    text = request.GET.get(name, str(least))
    if not (text.isdecimal() and len(text) < 10 and least <= int(text) <= most):
        raise BadRequest(f"{name} must be from {least} to {most}.")
    return int(text)
