"""Every reason for which a conversation may get no answer."""

from collections.abc import Iterator
from typing import NamedTuple

from django.utils.translation import gettext, ngettext

from chat_state.admin import display
from chat_state.admin.turn_rows import TurnRow, is_put_off, is_stalled, what_it_awaits
from chat_state.exceptions import InvalidState, MissingKey
from chat_state.runtime.channel import Channel
from chat_state.runtime.upkeep.status import is_resumed

Reason = tuple[str, str]
"""A sentence, and its tone."""


class Facts(NamedTuple):
    """What is stored for one conversation."""

    channel: Channel | None
    queue: list[TurnRow]
    waiting: int
    timers: list[TurnRow]
    failed: int
    has_open_actions: bool
    subscribed: bool
    is_taken_over: bool
    state: str | None
    is_web_chat: bool
    """Each message in a web chat is a mention, so it needs no subscription."""


def reasons(facts: Facts) -> list[Reason]:
    """Why the conversation may get no answer, worst first.

    With no reason, a note that all is well.
    """
    found = [*_of_channel(facts), *_of_queue(facts), *_of_the_rest(facts)]
    found.sort(key=lambda reason: ("error", "warning", "info").index(reason[1]))
    if facts.is_web_chat and not found:
        return [(gettext("Nothing is waiting."), "success")]
    return found or [(gettext("It is subscribed, and nothing is waiting."), "success")]


def _of_channel(facts: Facts) -> Iterator[Reason]:
    if (channel := facts.channel) is None:
        yield gettext("Its channel is no longer in this project, so nothing answers."), "error"
        return
    rules, handlers = channel.config.rules, channel.setup.handlers
    if not handlers.has(["on_mention", "on_message"]):
        yield gettext("Its channel has no handler for messages."), "error"
    elif facts.subscribed and not facts.is_web_chat and not handlers.has(["on_message"]):
        yield gettext("Its channel has no on_message, so only mentions are answered."), "warning"
    if facts.waiting >= rules.max_pending:
        yield gettext("Its queue is full, so new messages are refused."), "error"
    if facts.queue and rules.mode.drops:
        yield gettext("New messages are dropped while a turn is unfinished."), "warning"
    if (facts.queue or facts.timers) and not is_resumed(channel.setup):
        yield gettext("Nothing is resuming turns, so those that are due may not run."), "warning"
    try:
        rules.state.load(facts.state)
    except MissingKey:
        yield gettext("No encryption key opens its state, so its turns wait."), "error"
    except InvalidState:
        yield gettext("Its state does not fit the channel's type, so reading it fails."), "error"


def _of_queue(facts: Facts) -> Iterator[Reason]:
    running = [row for row in facts.queue if row.record.status == "running"]
    if any(map(is_stalled, running)):
        yield gettext("The worker of a turn is gone. The turn waits to be resumed."), "error"
    if live := [row for row in running if not is_stalled(row)]:
        spent = display.duration(max(row.now - (row.record.started_at or row.now) for row in live))
        said = gettext("A turn is running, and has been for %s.") % spent
        behind = ngettext("%d waits behind it.", "%d wait behind it.", facts.waiting)
        yield (f"{said} {behind % facts.waiting}", "warning") if facts.waiting else (said, "info")
    if row := next(filter(is_put_off, facts.queue), None):
        later, left = row.record, display.duration((row.record.ready_at or 0) - row.now)
        if later.wait_queue:
            yield gettext("A turn %s, and uses no attempt.") % what_it_awaits(later), "warning"
        elif later.attempt:
            yield gettext("A turn raised, and its next attempt is in %s.") % left, "warning"
        elif not running:
            yield gettext("A burst is being gathered, for %s more.") % left, "info"
    if facts.queue and not running and not is_put_off(facts.queue[0]):
        yield gettext("Turns are waiting, and no worker has taken them yet."), "warning"


def _of_the_rest(facts: Facts) -> Iterator[Reason]:
    if count := facts.failed:
        said = ngettext(
            "A turn failed, and has not been retried or discarded.",
            "%(count)d turns failed, and have not been retried or discarded.",
            count,
        )
        yield said % {"count": count}, "error"
    if not (facts.subscribed or facts.is_web_chat):
        yield gettext("It is not subscribed, so only mentions are answered."), "warning"
    if any((timer.record.ready_at or 0) <= timer.now for timer in facts.timers):
        yield gettext("A timer is due, and has not fired yet."), "warning"
    if facts.is_taken_over:
        yield gettext("Staff have taken it over, so messages reach no handler."), "warning"
    if facts.has_open_actions:
        yield gettext("Buttons are open, so the bot may be waiting for a click."), "info"
