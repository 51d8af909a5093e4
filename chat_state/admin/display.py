"""Stored text and times, fit for a page."""

import json
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlencode

from django.contrib.admin import AdminSite
from django.http import HttpRequest
from django.urls import reverse
from django.utils import formats, timezone
from django.utils.html import format_html
from django.utils.safestring import SafeString
from django.utils.translation import gettext, gettext_lazy

from chat_state.exceptions import StoreUnavailable
from chat_state.models import TranscriptEntry
from chat_state.runtime import events
from chat_state.runtime.setup import all_stores
from chat_state.stores import damage, tokens
from chat_state.stores.codec import Unreadable, load_json
from chat_state.stores.records import Conversation

LINE, PAGE = 120, 20_000
UNREADABLE = gettext_lazy("(no key in CHAT_STATE_ENCRYPTION_KEYS opens this)")


def _is_our_token(token: str) -> bool:
    try:
        return any(
            store.storage.actions.get(tokens.action_id(store.key_prefix, token))
            for store in all_stores().values()
        )
    except StoreUnavailable:
        return True


def may_read_text(request: HttpRequest) -> bool:
    names = ("chat_state.view_transcriptentry", "chat_state.view_turn")
    return any(map(request.user.has_perm, names))


def without_tokens(value: str) -> str:
    return tokens.redact_real(value, _is_our_token)


def shortened(value: object, limit: int) -> str:
    """The text cut to ``limit``, with no token in it and no character that a page cannot have."""
    # Past the cut too: that could divide a token, and each that is hidden shortens the text.
    shown = without_tokens(str(value)[: 4 * limit + 24])
    shown = f"{shown[:limit]}\u2026" if len(shown) > limit else shown
    return shown.replace("\0", "\u2400").encode(errors="backslashreplace").decode()


def text(value: object, limit: int = LINE) -> SafeString:
    """The value as HTML: escaped, ``shortened``, and unable to turn nearby text right to left."""
    value = UNREADABLE if isinstance(value, Unreadable) else value
    return format_html("<bdi>{}</bdi>", shortened(value, limit))


def block(value: str) -> SafeString:
    return format_html('<pre class="chat-state-block">{}</pre>', text(value, PAGE))


def json_block(value: Any) -> SafeString:
    return block(json.dumps(value, indent=2, ensure_ascii=False))


def event(payload: str, limit: int = LINE) -> SafeString:
    is_readable = payload and not isinstance(payload, Unreadable)
    return text(events.for_listing(payload).describe() if is_readable else payload, limit)


def stored_json(content: str) -> SafeString:
    with damage.passing_over("Stored JSON"):
        return block(content) if isinstance(content, Unreadable) else json_block(load_json(content))
    return block("")


def moment(value: float | None) -> str:
    if value is None:
        return "-"
    local = timezone.localtime(datetime.fromtimestamp(value, UTC))
    return f"{formats.date_format(local, 'DATE_FORMAT')}, {local:%H:%M:%S}"


def duration(seconds: float) -> str:
    for size, form in (
        (86400, gettext("%d days")),
        (3600, gettext("%d h")),
        (60, gettext("%d min")),
    ):
        if seconds >= 2 * size:
            return form % (seconds // size)
    return gettext("%d s") % max(seconds, 0)


def time_left(expires_at: float | None, now: float) -> str:
    if expires_at is None:
        return gettext("never expires")
    return duration(expires_at - now) if expires_at > now else gettext("expired")


def with_note(main: object, note: object) -> SafeString:
    """Two facts in one cell, so that a list fits a narrow page."""
    return format_html('{}<div class="quiet">{}</div>', main, note)


def labelled(count: int, label: str) -> SafeString:
    """A count with a label that shows on a phone, where a table has no header."""
    return format_html('<span data-label="{}">{}</span>', label, count)


def badge(label: object, tone: str) -> SafeString:
    return format_html('<span class="chat-state-badge {}">{}</span>', tone, label)


def liveness(expires_at: float, now: float) -> SafeString:
    return badge(gettext("live"), "good") if expires_at > now else badge(gettext("expired"), "bad")


def holder(owner: str) -> SafeString:
    host, _, pid = owner.rpartition(":")[0].rpartition(":")
    if host and pid.isdigit():
        return text(gettext("%(host)s, pid %(pid)s") % {"host": host, "pid": pid})
    return text(owner)


def conversation_url(site: str, ref: str) -> str:
    return reverse("admin:chat_state_conversation_change", args=[ref], current_app=site)


def conversation_link(site: AdminSite, request: HttpRequest, where: Conversation) -> SafeString:
    key = text(where.key, 60)
    if not request.user.has_perm("chat_state.view_conversation"):
        return key
    return format_html('<a href="{}">{}</a>', conversation_url(site.name, where.id), key)


def user_page(site: AdminSite, request: HttpRequest) -> str:
    """The address of the page of any user, or nothing for someone who may not see it."""
    if site.is_registered(TranscriptEntry) and request.user.has_perm(
        "chat_state.view_transcriptentry"
    ):
        return reverse("admin:chat_state_transcriptentry_chat", current_app=site.name)
    return ""


def user_link(site: AdminSite, request: HttpRequest, user_id: str | None) -> SafeString:
    if not (user_id and (page := user_page(site, request))):
        return text(user_id or "-", 60)
    query = urlencode({"user": user_id.encode(errors="backslashreplace")})
    return format_html('<a href="{}?{}">{}</a>', page, query, text(user_id, 60))
