"""What all our admin pages share: read-only rows, and lists that never count."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

from django.contrib import admin, messages
from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.admin.views.main import PAGE_VAR, ChangeList
from django.core.exceptions import PermissionDenied
from django.db import connections
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.template.response import TemplateResponse
from django.urls import URLPattern, path, reverse
from django.utils.translation import gettext

from chat_state.admin import display, where
from chat_state.fields import DigestField, escape
from chat_state.stores import encryption
from chat_state.stores.database.clock import Now
from chat_state.stores.ids import is_digest

_LAST_PAGE = 100_000
_MOST_WORDS = 20
_WORD = re.compile(r'"([^"]+)"|(\S+)')
_CONTENT = ("text", "error")


def having_words(term: str, fields: Iterable[str]) -> Q:
    """Each word or quoted phrase must be in one of the fields, as it is stored."""
    words = [escape(phrase or word) for phrase, word in _WORD.findall(term)][:_MOST_WORDS]
    return Q(
        *(Q(*(_containing(field, word) for field in fields), _connector=Q.OR) for word in words)
    )


def _containing(field: str, word: str) -> tuple[str, str]:
    """SQLite's ``LIKE`` knows the case of ASCII letters only."""
    needs_regex = not word.isascii() and connections[where.database()].vendor == "sqlite"
    return (f"{field}__iregex", re.escape(word)) if needs_regex else (f"{field}__icontains", word)


class UncountedList(ChangeList):
    """Reads one row more than a page, to learn whether there is another page."""

    def get_results(self, request: HttpRequest) -> None:
        if not 1 <= self.page_num <= _LAST_PAGE:
            raise IncorrectLookupParameters
        start = (self.page_num - 1) * self.list_per_page
        rows = list(self.queryset[start : start + self.list_per_page + 1])
        self.result_list = rows[: self.list_per_page]
        for row in self.result_list:
            row.request = request  # For the columns that depend on who is looking.
        self.result_count = self.full_result_count = len(self.result_list)
        self.show_admin_actions = bool(rows)
        self.show_full_result_count = self.can_show_all = self.multi_page = False
        self.previous_url = self._page_url(-1) if start else None
        self.next_url = self._page_url(1) if len(rows) > self.list_per_page else None

    def _page_url(self, step: int) -> str:
        return self.get_query_string({PAGE_VAR: str(self.page_num + step)})


class ReadOnlyAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    change_list_template = "admin/chat_state/list.html"
    list_per_page = 50
    show_facets = admin.ShowFacets.NEVER
    actions: Any = None

    class Media:
        css: ClassVar = {"all": ["chat_state/admin.css"]}

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def lookup_allowed(self, lookup: str, value: Any, request: Any = None) -> bool:
        """Only our filters: ``?value__startswith=`` would give away a secret a letter at a time."""
        names = (getattr(each, "parameter_name", None) for each in self.list_filter)
        return lookup in names

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[ChangeList]:
        return UncountedList

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        rows: QuerySet[Any] = super().get_queryset(request).annotate(now=Now())
        return rows.using(where.database())

    def get_object(self, request: HttpRequest, object_id: str, from_field: Any = None) -> Any:
        if isinstance(self.opts.pk, DigestField) and not is_digest(object_id):
            return None
        if row := super().get_object(request, object_id, from_field):
            row.request = request
        return row

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Any], search_term: str
    ) -> tuple[QuerySet[Any], bool]:
        term = search_term.strip()
        is_id = is_digest(term) and isinstance(self.opts.pk, DigestField)
        if is_id and (row := queryset.filter(pk=term)).exists():
            return row, False
        return queryset.filter(self.matching(request, term, self.search_fields)), False

    def matching(self, request: HttpRequest, term: str, fields: Sequence[str]) -> Q:
        """``having_words``, in those of the fields that are not encrypted."""
        readable = [name for name in fields if name not in _CONTENT or not encryption.keys()]
        if term and len(readable) < len(fields):
            said = gettext("Texts and errors are encrypted, so they cannot be searched.")
            self.message_user(request, said, messages.WARNING)
        return having_words(term, readable) if readable or not term else Q(pk__in=[])

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        elsewhere = [(each.name, type(each.store).__name__) for each in where.channels_elsewhere()]
        title = self.opts.verbose_name_plural
        context = {"elsewhere": elsewhere, "title": str(title).capitalize()}
        context |= {"user_page": display.user_page(self.admin_site, request)}
        return super().changelist_view(request, context | (extra_context or {}))

    def route(self, name: str, view: Callable[..., Any], permission: str = "") -> URLPattern:
        """A page under this model, for those who may view it and have ``permission``."""

        def guarded(request: HttpRequest) -> Any:
            if not self.may(request, permission):
                raise PermissionDenied
            return view(request)

        url_name = f"chat_state_{self.opts.model_name}_{name}"
        return path(f"{name}/", self.admin_site.admin_view(guarded), name=url_name)

    def may(self, request: HttpRequest, permission: str) -> bool:
        """Whether the user may view this model, and has this permission of ours if one is named."""
        is_granted = not permission or request.user.has_perm(f"chat_state.{permission}")
        return is_granted and self.has_view_permission(request)

    def url(self, name: str, **query: Any) -> str:
        url_name = f"admin:chat_state_{self.opts.model_name}_{name}"
        return reverse(url_name, query=query, current_app=self.admin_site.name)

    def page(self, request: HttpRequest, template: str, **context: Any) -> TemplateResponse:
        request.current_app = self.admin_site.name
        shared = {**self.admin_site.each_context(request), "opts": self.opts, "media": self.media}
        shared["user_page"] = display.user_page(self.admin_site, request)
        return TemplateResponse(request, f"admin/chat_state/{template}.html", shared | context)
