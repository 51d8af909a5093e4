"""Columns that several lists have."""

from typing import Any

from django.contrib import admin
from django.utils.translation import gettext_lazy as _

from chat_state.admin import display


class InConversationColumns:
    admin_site: admin.AdminSite

    @admin.display(description=_("channel"))
    def channel_(self, row: Any) -> str:
        return display.text(row.channel)

    @admin.display(description=_("conversation"))
    def conversation_(self, row: Any) -> str:
        site = self.admin_site.name
        return display.conversation_link(site, row.conversation_ref, row.conversation)
