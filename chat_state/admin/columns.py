"""A column that several lists have."""

from typing import Any

from django.contrib import admin
from django.utils.translation import gettext_lazy as _

from chat_state.admin import display


class ConversationColumn:
    admin_site: admin.AdminSite

    @admin.display(description=_("conversation"))
    def conversation_(self, row: Any) -> str:
        link = display.conversation_link(
            self.admin_site, row.request, row.conversation_ref, row.conversation
        )
        return display.with_note(link, display.text(row.channel))
