"""What the inbox shows of its chats and approvals. Content that no key opens is marked as such."""

from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import Any

from django.utils.translation import gettext

from chat_state import Channel
from chat_state.admin import display
from chat_state.contrib.agents.approvals import calls_asked_about
from chat_state.exceptions import MissingKey
from chat_state.runtime.chats import Listing
from chat_state.runtime.events.terms import Terms
from chat_state.runtime.upkeep import approvals
from chat_state.stores.records import Entry, EntryQuery, StoredAction, StoredChat

_MOST_READ_FOR_LAST_WORDS = 30


def title_of(channel: Channel[Any], chat: StoredChat) -> str:
    try:
        listed = Listing(channel.setup, "").listed(chat)
    except MissingKey:
        return display.text(display.UNREADABLE)
    return display.text((listed and listed.title) or chat.key)


def last_entry(channel: Channel[Any], chat: StoredChat, roles: Collection[str]) -> Entry | None:
    query = EntryQuery(channel.scope, None, chat.where, channel.setup.rules.retention)
    newest = islice(channel.setup.storage.transcripts.find(query, 2), _MOST_READ_FOR_LAST_WORDS)
    return next((entry for entry in newest if entry.role in roles), None)


def chat_row(channel: Channel[Any], chat: StoredChat, now: float) -> dict[str, Any]:
    last = last_entry(channel, chat, ("user", "operator"))
    return {
        "where": chat.where,
        "title": title_of(channel, chat),
        "reason": chat.staff_reason and display.text(chat.staff_reason, 300),
        "since": chat.staff_since,
        "waited": waited(now - (chat.staff_since or now)),
        "assignee": chat.assignee and display.text(chat.assignee),
        "unanswered": last
        and last.role == "user"
        and display.text(last.text or gettext("(no text)")),
    }


def approval_rows(
    channel: Channel[Any], actions: Iterable[StoredAction], now: float
) -> Iterator[dict[str, Any]]:
    for action in sorted(actions, key=lambda action: action.created_at):
        chat = channel.setup.storage.chats.get(action.conversation.id)
        row = {
            "title": chat and title_of(channel, chat),
            "where": action.conversation,
            "since": action.created_at,
            "waited": waited(now - action.created_at),
        }
        try:
            for approval in approvals.among(channel.setup, [action]):
                terms = Terms.unpack(action.terms)
                calls = calls_asked_about(terms and terms.data)
                yield row | {
                    "id": approval.id,
                    "question": display.text(approval.question or approval.name, 2000),
                    "details": display.block("\n".join(calls))
                    if calls
                    else display.json_block(terms and terms.data),
                    "choices": [(each, _label(each)) for each in approval.choices],
                    "is_for_staff": approval.is_for_staff,
                }
        except MissingKey:
            yield row | {"question": display.text(display.UNREADABLE)}


def waited(seconds: float) -> str:
    """A waiting time without seconds, so that a self-updating page is not redrawn each time."""
    return display.duration(seconds) if seconds >= 120 else gettext("under 2 min")


def _label(choice: str) -> str:
    return {"approve": gettext("Approve"), "deny": gettext("Deny")}.get(choice) or display.text(
        choice
    )
