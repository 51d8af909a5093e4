"""What all our admin pages share. A model gives them a place in the index, and permissions."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ClassVar

from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse
from django.template.response import TemplateResponse
from django.urls import URLPattern, path, reverse
from django.utils.translation import gettext

from chat_state.admin import display
from chat_state.contrib.pages import sessions
from chat_state.exceptions import StoreUnavailable
from chat_state.runtime import registry
from chat_state.runtime.channel import Channel


def _allowing_polls(view: Callable[..., HttpResponse]) -> Callable[..., HttpResponse]:
    """Have a page's own poll, which says what it has ``seen``, leave the session alone."""

    @wraps(view)
    def polled(request: HttpRequest, **arguments: str) -> HttpResponse:
        response = view(request, **arguments)
        if "seen" in request.GET:
            sessions.leave_alone(request, response)
        return response

    return polled


class PagesAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    """The base of our admin pages.

    It has none of Django's views, as records may be in any store.
    """

    class Media:
        css: ClassVar = {"all": ["chat_state/admin.css"]}

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def main_page(self, request: HttpRequest) -> HttpResponse:
        raise NotImplementedError

    def get_urls(self) -> list[URLPattern]:
        return [self.route("changelist", self.main_page, address="")]

    def route(
        self, name: str, view: Callable[..., Any], permission: str = "", address: str | None = None
    ) -> URLPattern:
        """A page under this model, for those who may view it and have ``permission``."""

        def guarded(request: HttpRequest, **arguments: str) -> Any:
            if not self.may(request, permission):
                raise PermissionDenied
            try:
                return view(request, **arguments)
            except StoreUnavailable as error:
                title = gettext("A store is unavailable")
                response = self.page(request, "outage", title=title, outages=[error])
                response.status_code = 503
                return response

        return path(
            f"{name}/" if address is None else address,
            _allowing_polls(self.admin_site.admin_view(guarded)),
            name=f"chat_state_{self.opts.model_name}_{name}",
        )

    def may(self, request: HttpRequest, permission: str) -> bool:
        """Whether the user may view this model, and has this permission of ours if one is named."""
        is_granted = not permission or request.user.has_perm(f"chat_state.{permission}")
        return is_granted and self.has_view_permission(request)

    def url(self, name: str, /, *args: str, **query: Any) -> str:
        url_name = f"admin:chat_state_{self.opts.model_name}_{name}"
        return reverse(url_name, args=args, query=query, current_app=self.admin_site.name)

    def page(self, request: HttpRequest, template: str, **context: Any) -> TemplateResponse:
        request.current_app = self.admin_site.name
        shared = {**self.admin_site.each_context(request), "opts": self.opts, "media": self.media}
        shared["user_page"] = display.user_page(self.admin_site, request)
        return TemplateResponse(request, f"admin/chat_state/{template}.html", shared | context)


class OneChannelAdmin(PagesAdmin):
    """Pages that show one channel at a time. Each offers the others, also in an outage."""

    def channel(self, request: HttpRequest) -> Channel[Any] | None:
        """The channel that the URL names, or else the first."""
        first = next(iter(registry.channels.values()), None)
        return registry.channels.get(request.GET.get("channel", ""), first)

    def page(self, request: HttpRequest, template: str, **context: Any) -> TemplateResponse:
        chosen = self.channel(request)
        choices = {"channel_names": [*registry.channels], "channel": chosen and chosen.name}
        return super().page(request, template, **choices, **context)
