from typing import Any

from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext

from chat_state.admin import display, where
from chat_state.admin.base import ReadOnlyAdmin
from chat_state.models import Overview
from chat_state.runtime.upkeep.status import read_status


@admin.register(Overview)
class OverviewAdmin(ReadOnlyAdmin):
    fields = ("job",)

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        if not self.has_view_permission(request):
            raise PermissionDenied
        status, here = read_status(), {channel.name for channel in where.channels_here()}

        def span(seconds: float | None) -> str | None:
            return None if seconds is None else display.duration(seconds)

        return self.page(
            request,
            "overview",
            title=gettext("Overview"),
            warnings=status.warnings,
            channels=[
                (c, span(c.oldest_waiting_seconds), c.channel in here) for c in status.channels
            ],
            lines=[
                (each.channel, tenant, reason, count)
                for each in status.channels
                for reason, by_tenant in (
                    (gettext("an outage"), each.waiting_for_outage),
                    (gettext("the tenant's cap"), each.waiting_for_cap),
                )
                for tenant, count in by_tenant.items()
            ],
            services=[
                (each.channel, service, count)
                for each in status.channels
                for service, count in each.waiting_for_service.items()
            ],
            jobs=[(job, span(job.seconds_ago)) for job in status.jobs],
        )
