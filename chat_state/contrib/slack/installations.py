"""Finds the Bolt app and the token for a conversation, in a process that got none of its events."""

from collections.abc import Mapping
from copy import copy
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from django.core.exceptions import ImproperlyConfigured

from chat_state import Channel
from chat_state.contrib.platforms import call_user, digest
from chat_state.contrib.slack import rotation
from chat_state.contrib.slack.address import Address
from chat_state.contrib.slack.outlet import SlackOutlet, to_chat_state_error
from chat_state.exceptions import PlatformUnavailable, ReplyRefused

_apps: WeakKeyDictionary[Channel[Any], dict[str, Any]] = WeakKeyDictionary()
"""Each channel's Bolt apps, by their fingerprints."""


def add(channel: Channel[Any], app: Any) -> None:
    _apps.setdefault(channel, {})[_fingerprint(app)] = app
    rotation.make_exclusive(_authorize(app), channel)
    channel.add_outlet("slack:", _outlet)


def note(channel: Channel[Any], app: Any, address: Address, context: Mapping[str, Any]) -> None:
    """Keep which of our apps the key's app id stands for, and what else Bolt's lookup needs."""
    found = context["authorize_result"]
    installation = {
        "app": _fingerprint(app),
        "enterprise_id": found.enterprise_id or context.get("enterprise_id"),
        "is_enterprise_install": bool(context.get("is_enterprise_install")),
    }
    if channel.store.get(_key(channel, address)) != installation:
        channel.store.set(_key(channel, address), installation)


def _outlet(channel: Channel[Any], conversation: str) -> SlackOutlet:
    return SlackOutlet(partial(_client_for, channel), channel, conversation)


def _client_for(channel: Channel[Any], address: Address) -> Any:
    apps, installation = _apps[channel], channel.store.get(_key(channel, address), {})
    app = next(iter(apps.values())) if len(apps) == 1 else apps.get(installation.get("app"))
    if app is None:
        raise ImproperlyConfigured(
            f"Channel {channel.name!r} has several Slack apps, and none with today's credentials "
            "has had an event from this workspace. Write to the bot once, or use slack.reply."
        )
    if not _authorize(app):
        return app.client
    client = copy(app.client)
    client.token = _token(app, address, installation)
    return client


def _token(app: Any, address: Address, installation: Mapping[str, Any]) -> str:
    """Return a workspace's bot token from Bolt's lookup, which rotates one about to expire."""
    from slack_bolt import BoltContext  # noqa: PLC0415  # The rest works without the extra.

    is_org_wide = installation.get("is_enterprise_install", address.workspace.startswith("E"))
    where = {
        "enterprise_id": address.workspace if is_org_wide else installation.get("enterprise_id"),
        "team_id": None if is_org_wide else address.workspace,
    }
    context = BoltContext(
        where, client=app.client, logger=app.logger, is_enterprise_install=is_org_wide
    )
    authorize = partial(_authorize(app), context=context, user_id=None, **where)
    failure: Exception = ReplyRefused("The Slack app is not installed in this workspace.")
    try:
        # Bolt also finds nothing if its test of the token fails. Slack's answer to ours says why.
        found = call_user(authorize) or rotation.stored_bot(_authorize(app), where, is_org_wide)
        if found and found.bot_token:
            return str(found.bot_token)
    except NotImplementedError:
        failure = PlatformUnavailable("Bolt found no working bot token for the workspace.")
    except Exception as error:
        failure = to_chat_state_error(error)
    raise failure


def _authorize(app: Any) -> Any:
    """Return the app's ``authorize`` function, or None for an app with one fixed token."""
    return getattr(app, "_authorize", None) or getattr(app, "_async_authorize", None)


def _fingerprint(app: Any) -> str:
    return digest(str(app._signing_secret if _authorize(app) else app.client.token))


def _key(channel: Channel[Any], address: Address) -> str:
    return f"chat_state:slack:{channel.scope.id}:{address.app}:{address.workspace}"
