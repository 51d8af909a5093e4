"""What the platform modules have in common."""

from collections.abc import Callable, Container
from datetime import timedelta
from typing import Any, TypeVar

from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext_lazy as _
from django.views.decorators.csrf import csrf_exempt
from pydantic import BaseModel, ValidationError

from chat_state import Outcome
from chat_state.exceptions import InvalidValue
from chat_state.stores.ids import digest
from chat_state.stores.tokens import redact

Shape = TypeVar("Shape", bound=BaseModel)
View = Callable[[HttpRequest], HttpResponse]

# Far past Slack's last retry, after about six minutes, and as long as Telegram keeps an update.
REDELIVERY_WINDOW = timedelta(hours=24)

REFUSALS = {
    Outcome.FORBIDDEN: _("You are not allowed to use this button."),
    Outcome.EXPIRED: _("This button has expired."),
    Outcome.ALREADY_DECIDED: _("This has already been decided."),
}


def parse(shape: type[Shape], payload: Any, platform: str) -> Shape:
    """Validate a payload against a pydantic model. Raises ``InvalidValue`` for its first error."""
    try:
        return shape.model_validate(payload)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "the body"
        raise InvalidValue(f"Malformed {platform} payload: {where}: {first['msg']}.") from None


def without(keys: Container[str], value: Any) -> Any:
    """JSON, with these keys left out at every depth, and without the tokens of quoted buttons."""
    if isinstance(value, str):
        return redact(value)
    if isinstance(value, dict):
        return {key: without(keys, each) for key, each in value.items() if key not in keys}
    return [without(keys, each) for each in value] if isinstance(value, list) else value


def store_key(purpose: str, *names: str) -> str:
    """Return a key for the store's own values, from which ``names`` cannot be read."""
    return f"chat_state:{purpose}:{digest(*names)}"


def plain_response(text: str, status: int) -> HttpResponse:
    """Return an HTTP response in plain UTF-8 text."""
    return HttpResponse(text, status=status, content_type="text/plain; charset=utf-8")


def webhook(view: View) -> View:
    """Exempt a view from CSRF and login checks.

    A platform proves itself with a secret, not with a session.
    """
    exempt = csrf_exempt(view)
    exempt.login_required = False  # type: ignore[attr-defined]
    return exempt
