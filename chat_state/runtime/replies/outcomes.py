"""Replaces the buttons of an approval by its outcome, wherever they were posted."""

from functools import partial
from typing import Any

from django.utils.translation import gettext as _

from chat_state.exceptions import ReplyRefused
from chat_state.log import logger
from chat_state.runtime.events.click import Action, ClickPayload
from chat_state.runtime.outlet import MAX_LABEL, MakeOutlet, Outlet, Part, Span
from chat_state.runtime.replies.context import ReplyContext
from chat_state.runtime.replies.messages import or_as_plain_text
from chat_state.stores.ids import digest

Post = dict[str, Any]
"""A message with buttons, as their action keeps it."""


def waits_for_staff() -> str:
    return _("Our staff have been asked to decide this.")


def note_post(context: ReplyContext, id_: Any, part: Part) -> None:
    """Record a posted message with the action of its buttons, if they all belong to one action."""
    actions = context.effects.actions
    ids = {actions.id_of(button.token) for button in part.buttons}
    if len(ids) == 1:
        labels = {button.choice: button.label for button in part.buttons}
        post = {"conversation": context.conversation, "id": id_, "labels": labels}
        actions.note_post(ids.pop(), post | {"spans": part.spans})


def show_outcomes(context: ReplyContext, given: MakeOutlet | None = None) -> None:
    """Replace buttons with the outcome, for the approvals that this turn decides or replaces."""
    effects, payload = context.effects, context.effects.payload
    if isinstance(payload, ClickPayload) and payload.decides_approval:
        if context.decided_posts is None:
            context.decided_posts = effects.actions.posts(payload)
        for post in context.decided_posts:
            _show(context, given, post, _outcome(payload.subject, post))
    for post in effects.replacements.posts:
        _show(context, given, post, _("Replaced by a newer request"))


def _outcome(action: Action, post: Post) -> str:
    label = post["labels"].get(action.choice, action.choice)
    return _("Timed out") if action.timed_out else _("Decided: %s") % label[:MAX_LABEL]


def _show(context: ReplyContext, given: MakeOutlet | None, post: Post, outcome: str) -> None:
    key = post.get("conversation", context.conversation)
    outlet = context.setup.outlet(key, given if key == context.conversation else None)
    if given and not outlet and key.partition(":")[0] == context.conversation.partition(":")[0]:
        outlet = context.setup.outlet(key, given)
    if outlet and outlet.has("edit"):
        step = f"chat_state: outcome {digest(key, str(post['id']))}"
        context.paced_step(step, outlet, "edit", partial(_edit, outlet, post, outcome))


def _edit(outlet: Outlet, post: Post, outcome: str) -> None:
    stored = post.get("spans") or [[post["text"], ()]]
    spans = tuple(Span(text, tuple(styles), *rest) for text, styles, *rest in stored)
    try:
        or_as_plain_text(partial(outlet.edit, post["id"]), Part(spans, note=outcome))
    except ReplyRefused as error:  # Someone may have deleted it.
        logger.info("An approval keeps its buttons. %s", error)
