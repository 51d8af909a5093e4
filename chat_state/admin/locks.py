"""Locks, and above them the leases that running turns hold."""

from typing import Any

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.html import format_html
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from chat_state.admin import display, where
from chat_state.admin.base import having_words
from chat_state.admin.operations import OperableAdmin, Operation
from chat_state.admin.stored import conversation_of
from chat_state.models import Lock, Turn
from chat_state.runtime.upkeep import operations as engine
from chat_state.stores.database.clock import Now
from chat_state.stores.database.queries import delete
from chat_state.stores.ids import digest

_LEASES_SHOWN = 100


def _locks() -> QuerySet[Lock]:
    return Lock.objects.using(where.database())


def _leases() -> QuerySet[Turn]:
    return Turn.objects.using(where.database()).filter(status="running").defer("payload", "error")


def _release_lock(lock: Lock) -> bool:
    # By time too, since a newer holder may use the same name. A datetime is a rounded float.
    taken_by = lock.acquired_at.timestamp() + 1e-5
    same = _locks().filter(pk=lock.pk, owner_ref=lock.owner_ref, acquired_at__lte=taken_by)
    return bool(delete(same))


def _release_lease(turn: Turn) -> bool:
    turns, channel = where.turns_of(turn.prefix), where.channel_of(turn.scope)
    return engine.release(
        turns, conversation_of(turn), turn.id, turn.owner, channel.setup if channel else None
    )


def _held(key: str, owner: str) -> str:
    return format_html(gettext("{}, held by {}"), display.text(key), display.holder(owner))


@admin.register(Lock)
class LockAdmin(OperableAdmin):
    change_list_template = "admin/chat_state/locks.html"
    list_display = fields = ("key_", "holder", "age", "time_left", "status")
    list_display_links = None
    search_fields = ("key", "owner")
    ordering = ("-expires_at",)
    operations = (
        Operation(
            name="release",
            label=_("Release"),
            permission="release_lock",
            warning=_("Its holder may still be at work, and someone else can then take the lock."),
            rows=_locks,
            describe=lambda lock: _held(lock.key, lock.owner),
            perform=_release_lock,
            version=lambda lock: digest(lock.owner, lock.acquired_at.isoformat()),
        ),
        Operation(
            name="release_lease",
            label=_("Release"),
            permission="release_lock",
            warning=_(
                "The holder can write no more, and the turn runs again: on a worker, at the next "
                "resume, or with the conversation's next event."
            ),
            rows=_leases,
            describe=lambda turn: _held(turn.conversation, turn.owner),
            perform=_release_lease,
            applies=lambda turn: turn.status == "running",
            version=lambda turn: digest(turn.owner),
        ),
    )

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        sought = having_words(request.GET.get("q", ""), ["conversation"])
        turns = _leases().filter(sought).annotate(now=Now())
        leases = [
            (
                display.conversation_link(
                    self.admin_site, request, t.conversation_ref, t.conversation
                ),
                display.text(t.channel),
                display.holder(t.owner),
                display.between(t.started_at, t.now),
                display.time_left(t.lease_until, t.now),
                display.liveness(t.lease_until, t.now),
                self.links(request, t, request.get_full_path()),
            )
            for t in turns.order_by("lease_until")[:_LEASES_SHOWN]
        ]
        context = {"leases": leases, "leases_cut": len(leases) == _LEASES_SHOWN}
        return super().changelist_view(request, context)

    @admin.display(description=_("key"))
    def key_(self, lock: Any) -> str:
        return display.text(lock.key)

    @admin.display(description=_("holder"))
    def holder(self, lock: Any) -> str:
        return display.holder(lock.owner)

    @admin.display(description=_("age"), ordering="-acquired_at")
    def age(self, lock: Any) -> str:
        return display.between(lock.acquired_at, lock.now)

    @admin.display(description=_("time left"), ordering="expires_at")
    def time_left(self, lock: Any) -> str:
        return display.time_left(lock.expires_at, lock.now)

    @admin.display(description=_("status"))
    def status(self, lock: Any) -> str:
        return display.liveness(lock.expires_at, lock.now)
