"""The status and the JSON body with which a request is refused."""

from django.conf import settings
from django.core.exceptions import RequestDataTooBig
from django.http import JsonResponse
from django.utils.translation import gettext as _

from chat_state.exceptions import InvalidValue, MissingKey, QueueFull, StoreUnavailable
from chat_state.log import logger


class Refused(Exception):
    """Raised in a route, to answer with this status and a JSON error."""

    def __init__(self, status: int, reason: object, code: str = "", retry_after: int = 2) -> None:
        super().__init__(str(reason))
        self.status, self.code, self.retry_after = status, code, retry_after

    def response(self) -> JsonResponse:
        body = {"error": str(self)} | ({"code": self.code} if self.code else {})
        headers = {"Retry-After": str(self.retry_after)} if self.status in (429, 503) else {}
        return JsonResponse(body, status=self.status, headers=headers)


def refusal_for(error: Exception) -> Refused | None:
    """Return the refusal for an error, or None if it is neither the client's nor an outage."""
    match error:
        case Refused():
            return error
        case InvalidValue():
            return Refused(400, error)
        case RequestDataTooBig():
            limit = settings.DATA_UPLOAD_MAX_MEMORY_SIZE
            return Refused(413, _("The request is too large: the limit is %s bytes.") % limit)
        case QueueFull():
            return Refused(429, _("Too many messages are waiting in this chat."))
        case StoreUnavailable() | MissingKey():
            if isinstance(error, MissingKey):
                logger.error("A web chat cannot be read. %s", error)
            return Refused(503, _("The chat is unavailable. Try again shortly."))
    return None
