import logging
import re
from typing import TYPE_CHECKING, Any

from django.core.exceptions import ImproperlyConfigured

from chat_state import Channel, Click
from chat_state.contrib._shared import REFUSALS
from chat_state.contrib.slack.events import ACTION_PREFIX, click, message
from chat_state.exceptions import InvalidValue

if TYPE_CHECKING:
    from slack_bolt import App

logger = logging.getLogger("chat_state")


def connect(app: "App", channel: Channel[Any]) -> None:
    """Send the app's messages, mentions and our buttons' clicks to ``channel``."""
    from slack_bolt import App, BoltResponse  # noqa: PLC0415  # The rest works without the extra.

    if not isinstance(app, App):
        raise ImproperlyConfigured("connect(app, channel) takes a slack_bolt.App, not an AsyncApp.")

    # As a listener's middleware this runs after the signature check and before the response,
    # whatever process_before_response says. So an outage is a 500, which Slack sends again.
    def deliver(body: dict[str, Any], context: Any) -> BoltResponse:
        try:
            event = message(body, bot_user_id=context.bot_user_id) or click(body)
        except InvalidValue as error:
            headers = {"content-type": "text/plain; charset=utf-8", "x-slack-no-retry": "1"}
            return BoltResponse(status=400, body=str(error), headers=dict(headers))
        refusal = event and REFUSALS.get(channel.dispatch(event))
        if refusal and isinstance(event, Click):
            _tell(context.client, event, str(refusal))
        return BoltResponse(status=200)

    def never_reached() -> None:
        pass

    app.event(re.compile("^(message|app_mention)$"), middleware=[deliver])(never_reached)
    app.action(re.compile(f"^{ACTION_PREFIX}"), middleware=[deliver])(never_reached)


def _tell(client: Any, event: Click, text: str) -> None:
    where = {"channel": event.data["channel"], "thread_ts": event.data["thread_ts"]}
    try:
        client.chat_postEphemeral(user=event.actor, text=text, **where)
    except Exception as error:
        logger.warning("Slack did not show why a click was refused: %s", type(error).__name__)
