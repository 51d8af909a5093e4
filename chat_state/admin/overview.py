from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext

from chat_state.admin import display
from chat_state.admin.base import PagesAdmin
from chat_state.models import Overview
from chat_state.runtime.upkeep.status import read_status


@admin.register(Overview)
class OverviewAdmin(PagesAdmin):
    def main_page(self, request: HttpRequest) -> HttpResponse:
        status = read_status()

        def span(seconds: float | None) -> str | None:
            return None if seconds is None else display.duration(seconds)

        return self.page(
            request,
            "overview",
            title=gettext("Overview"),
            warnings=status.warnings,
            channels=[(c, span(c.oldest_waiting_seconds)) for c in status.channels],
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
