"""Slack's payloads as events."""

import re
from collections.abc import Mapping
from typing import Any

from chat_state import Click, Message
from chat_state.contrib.platforms import REDELIVERY_WINDOW, is_token, parse
from chat_state.contrib.slack import contents, shapes
from chat_state.contrib.slack.address import Address
from chat_state.exceptions import InvalidValue

ACTION_PREFIX = "chat_state:"
# The other subtypes are edits, deletions, joins and other news of the channel.
_WRITTEN_BY_A_PERSON = (None, "file_share", "thread_broadcast", "me_message")


def message(body: Mapping[str, Any], *, bot_user_id: str | None = None) -> Message | None:
    """An Events API payload as a ``Message``, or None if it is no new message from a person.

    The ``message`` and the ``app_mention`` of one mention give the same ``Message``.
    """
    if parse(shapes.Kind, body, "Slack").type != "event_callback":
        return None
    kind = parse(shapes.Envelope, body, "Slack").event
    is_new = kind.subtype in _WRITTEN_BY_A_PERSON and not kind.edited
    if kind.type not in ("message", "app_mention") or not is_new or kind.bot_id:
        return None
    envelope = parse(shapes.MessageEnvelope, body, "Slack")
    # In a shared channel the envelope's team may be the sender's. This one installed the app.
    install = next(iter(envelope.authorizations), shapes.Authorization())
    bot = bot_user_id or (install.user_id if install.is_bot else None)
    post, text = envelope.event, envelope.event.text or ""
    if post.user == bot:
        return None
    conversation, data = _conversation(
        envelope.api_app_id,
        install.team_id or envelope.team_id,
        install.enterprise_id,
        install.is_enterprise_install,
        post.channel,
        post.ts,
        post.thread_ts,
    )
    names_bot = bool(bot and re.search(rf"<@{re.escape(bot)}[>|]", text))
    data |= contents.data_of(post)
    return Message(
        id=post.ts,
        conversation=conversation,
        text=contents.text_of(post),
        actor=post.user,
        platform="slack",
        is_mention=names_bot or post.type == "app_mention" or _is_direct(post.channel),
        is_private=_is_direct(post.channel),
        data=data,
        files=contents.files_of(data),
        dedup_ttl=REDELIVERY_WINDOW,
    )


def click(body: Mapping[str, Any]) -> Click | None:
    """A ``block_actions`` payload as a ``Click``, or None if it is no button of ours."""
    if parse(shapes.Kind, body, "Slack").type != "block_actions":
        return None
    payload = parse(shapes.BlockActions, body, "Slack")
    button = next((each for each in payload.actions if each.type == "button"), None)
    ts = payload.container.message_ts or payload.message.ts
    if button is None or not button.value or payload.channel is None or ts is None:
        return None
    if not (button.action_id.startswith(ACTION_PREFIX) or is_token(button.value)):
        return None
    thread_ts = payload.container.thread_ts or payload.message.thread_ts
    conversation, data = _conversation(
        payload.api_app_id,
        payload.team.id if payload.team else None,
        payload.enterprise.id if payload.enterprise else None,
        payload.is_enterprise_install,
        payload.channel.id,
        ts,
        thread_ts,
    )
    # Of an ephemeral message Slack may tell the channel alone.
    if is_partial := payload.container.is_ephemeral and not thread_ts:
        conversation = Address.of(conversation)._replace(thread_ts=None).key
    return Click(
        id=f"click:{payload.user.id}:{button.action_ts}",
        conversation=conversation,
        token=button.value,
        actor=payload.user.id,
        platform="slack",
        data=data,
        dedup_ttl=REDELIVERY_WINDOW,
        is_partial=is_partial,
    )


def _is_direct(channel: str) -> bool:
    """Whether a channel is a direct message, as its id shows.

    Neither ``app_mention`` nor a click says what kind of channel it is.
    """
    return channel.startswith("D")


def _conversation(
    app: str,
    team: str | None,
    enterprise: str | None,
    is_org_wide: bool,
    channel: str,
    ts: str,
    thread_ts: str | None,
) -> tuple[str, dict[str, Any]]:
    """The conversation's key, and where to reply.

    A message in a channel starts a thread. Direct messages outside threads are one conversation.
    """
    workspace = enterprise if is_org_wide else team
    if not workspace:
        raise InvalidValue("Malformed Slack payload: it names no workspace.")
    thread: str | None = thread_ts or ts
    if _is_direct(channel) and thread == ts:
        thread = None
    key = Address(app, workspace, channel, thread).key
    install = {"app_id": app, "team_id": team, "enterprise_id": enterprise}
    return key, install | {"channel": channel, "thread_ts": thread, "ts": ts}
