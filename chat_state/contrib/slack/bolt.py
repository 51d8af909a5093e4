"""A slack-bolt app, sync or async, wired to a channel."""

import re
from functools import partial
from inspect import iscoroutinefunction
from typing import TYPE_CHECKING, Any

from django.core.exceptions import ImproperlyConfigured

from chat_state import Channel, Click
from chat_state.contrib.platforms import REFUSALS, call_user, run_shielded
from chat_state.contrib.slack import installations
from chat_state.contrib.slack.address import Address
from chat_state.contrib.slack.duplicates import as_first_seen
from chat_state.contrib.slack.edits import apply_edit
from chat_state.contrib.slack.events import ACTION_PREFIX, click, message
from chat_state.exceptions import InvalidValue, ReplyRefused
from chat_state.log import logger

if TYPE_CHECKING:
    from slack_bolt import App
    from slack_bolt.async_app import AsyncApp


def connect(app: "App | AsyncApp", channel: Channel[Any]) -> None:
    """Send the app's messages and our buttons' clicks to ``channel``, and its replies back."""
    bolt: Any = app
    is_async = iscoroutinefunction(getattr(app, "async_dispatch", None))
    if not (is_async or hasattr(app, "middleware")):
        raise ImproperlyConfigured("connect(app, channel) takes a slack_bolt App or AsyncApp.")

    # As a listener's middleware this runs after the signature check and before the response,
    # whatever process_before_response says. So an outage is a 500, which Slack sends again.
    def deliver(body: dict[str, Any], context: Any) -> Any:
        return _deliver(channel, app, body, context)

    async def adeliver(body: dict[str, Any], context: Any) -> Any:
        return await run_shielded(_deliver, channel, app, body, context)

    middleware = adeliver if is_async else deliver
    bolt.event(re.compile("^(message|app_mention)$"), middleware=[middleware])(middleware)
    bolt.action(re.compile(f"^{ACTION_PREFIX}"), middleware=[middleware])(middleware)

    # Bolt has no hook for a failed authorization.
    dispatch = bolt.async_dispatch if is_async else bolt.dispatch

    async def adispatch(request: Any) -> Any:
        return _unless_unauthorized(request, await dispatch(request))

    if is_async:
        bolt.async_dispatch = adispatch
    else:
        bolt.dispatch = lambda request: _unless_unauthorized(request, dispatch(request))
    installations.add(channel, app)


def _deliver(channel: Channel[Any], app: Any, body: dict[str, Any], context: Any) -> Any:
    try:
        event = message(body, bot_user_id=context.bot_user_id) or click(body)
        if event is None:
            apply_edit(channel, body, context.bot_user_id)
    except InvalidValue as error:
        return _response(400, str(error), **{"x-slack-no-retry": "1"})
    if event is None:
        return _response(200)
    installations.note(channel, app, Address.of(event.conversation), context)
    event = as_first_seen(channel, event, body)  # type: ignore[type-var]
    try:
        refusal = REFUSALS.get(channel.dispatch(event))
    except ReplyRefused:  # An inline turn has failed for good. To send it again would not help.
        return _response(200)
    if refusal and isinstance(event, Click):
        _show_refusal(context.client, event, str(refusal))
    return _response(200)


def _show_refusal(client: Any, event: Click, text: str) -> None:
    thread_ts = None if event.is_partial else event.data["thread_ts"]
    where = {"channel": event.data["channel"], "thread_ts": thread_ts, "user": event.actor}
    try:
        call_user(partial(client.chat_postEphemeral, text=text, **where))
    except Exception as error:
        logger.warning("Slack did not show why a click was refused: %s", type(error).__name__)


def _unless_unauthorized(request: Any, response: Any) -> Any:
    """Return Bolt's response, or a 503 if the app could not be authorized.

    When ``auth.test`` or ``authorize`` fails, Bolt drops the event and answers 200.
    """
    is_event = request.body.get("type") in ("event_callback", "block_actions")
    if is_event and response.status == 200 and request.context.authorize_result is None:
        return _response(503, "The app could not be authorized: send it again later.")
    return response


def _response(status: int, text: str = "", **headers: Any) -> Any:
    from slack_bolt import BoltResponse  # noqa: PLC0415  # The rest works without the extra.

    headers["content-type"] = "text/plain; charset=utf-8"
    return BoltResponse(status=status, body=text, headers=headers)
