"""Why a request to a model has failed, whichever client or framework raised the error.

Each fact here is from the source of the provider's own client, or from its list of errors.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal

from chat_state.exceptions import ChatStateError, InvalidValue, RetryLater
from chat_state.runtime import retry

Cause = Literal["busy", "unreachable", "no credit", "refused", "misconfigured"]
"""Why a request failed: ``refused`` for its content, ``misconfigured`` for key, model or path."""

# In each table the first match counts. A provider's error has a code where it has no status, as
# inside a stream, and the code says more: no credit comes as a 400, a 402 or a 429.
_BY_CODE: dict[Cause, str] = {
    "no credit": "insufficient_quota billing_hard_limit_reached billing_not_active billing_error "
    "servicequotaexceededexception modelquotaexceedederror",
    "misconfigured": "authentication_error permission_error not_found_error invalid_api_key "
    "model_not_found unauthenticated permission_denied not_found failed_precondition "
    "accessdeniedexception resourcenotfoundexception modelauthenticationerror",
    "busy": "server_error rate_limit_exceeded server_is_overloaded vector_store_timeout "
    "api_error overloaded_error rate_limit_error timeout_error "
    "resource_exhausted unavailable internal deadline_exceeded "
    "throttlingexception internalserverexception serviceunavailableexception "
    "modelnotreadyexception modelstreamerrorexception modeltimeoutexception "
    "modelratelimiterror modelunavailableerror modelservererror openairesponsesservererror",
    "refused": "context_length_exceeded invalid_prompt invalid_image invalid_image_format "
    "invalid_base64_image invalid_image_url image_too_large image_parse_error request_too_large "
    "validationexception modelcontextwindowexceedederror contextoverflowerror",
}
_CODES = {cause: {*codes.split()} for cause, codes in _BY_CODE.items()}
# For the errors whose code is only that of any bad request, or of any rate limit.
_BY_WORDS: dict[Cause, re.Pattern[str]] = {
    "no credit": re.compile(r"credit balance is too low|specified API usage limits|PerDay"),
    "misconfigured": re.compile(r"API key not valid|API_KEY_INVALID"),
}
_BAD_REQUEST = {"invalid_request_error", "invalid_argument"}
_NO_ANSWER = {
    *("connectionerror", "timeouterror", "apiconnectionerror", "transporterror"),
    *("httpclienterror", "modelconnectionerror", "modeltimeouterror", "modelrequesttimeout"),
    "incompletestreamerror",
}
# For a failed response, LangChain and OpenAI's Agents SDK have the code only in their error's text.
_WITH_CODE_IN_TEXT = ("ValueError", "ModelBehaviorError")
_CODE_IN_TEXT = re.compile(r"(?:^|\bcode='?|'code': ')(\w+)[:';.]")


def cause_of(error: BaseException) -> Cause | None:
    """Classify a model's error, or return None if its cause is unknown.

    For a group of errors, from a model and its fallbacks, return the cause most likely to clear up.
    """
    if isinstance(error, BaseExceptionGroup):
        return _likeliest_to_pass(map(cause_of, error.exceptions))
    if isinstance(error, ChatStateError):
        return None
    codes, status = {*_codes(error)}, _status(error)
    words = str(error) if status else ""
    by_words = (cause for cause, pattern in _BY_WORDS.items() if pattern.search(words))
    by_code = (cause for cause, known in _CODES.items() if codes & known)
    if cause := next(by_words, None) or next(by_code, None) or _by_status(status):
        return cause
    if codes & _BAD_REQUEST:
        return "refused"
    if codes & _NO_ANSWER:
        return "unreachable"
    return cause_of(error.__cause__) if error.__cause__ else None


def cause_in_a_tool(error: BaseException) -> Cause | None:
    """Classify an error that a tool raised, but only if it has an HTTP client's ``status_code``.

    A tool's own errors could be mistaken for any of a provider's.
    """
    if isinstance(error, BaseExceptionGroup):
        return _likeliest_to_pass(map(cause_in_a_tool, error.exceptions))
    return cause_of(error) if isinstance(getattr(error, "status_code", None), int) else None


def error_to_raise(error: Exception, cause: Cause | None) -> Exception:
    """Return the error to raise so that the turn waits or fails at once, as ``cause`` requires."""
    if cause in ("busy", "unreachable"):
        headers = getattr(getattr(error, "response", None), "headers", {})
        with suppress(InvalidValue):
            if seconds := getattr(error, "retry_after", None) or headers.get("retry-after"):
                pause = RetryLater(seconds, service=retry.service_of(error))
                pause.__cause__ = error
                return pause
        retry.mark_outage(error)
    elif cause:
        retry.mark_final(error)
    return error


def _likeliest_to_pass(causes: Iterable[Cause | None]) -> Cause | None:
    order = ("busy", "unreachable", None, "refused", "no credit", "misconfigured")
    return min(causes, key=order.index)


def _by_status(status: int) -> Cause | None:
    if status in (408, 409, 429) or status >= 500:
        return "busy"
    if status in (400, 413, 422):
        return "refused"
    return None if status < 400 else "no credit" if status == 402 else "misconfigured"


def _status(error: BaseException) -> int:
    """Return the error's HTTP status, or 0 if it has none.

    Google's client calls it ``code``, and botocore keeps it in ``response``.
    """
    in_response = _inside(getattr(error, "response", None), "ResponseMetadata", "HTTPStatusCode")
    is_googles = hasattr(error, "details") and hasattr(error, "status")
    found = getattr(error, "status_code", getattr(error, "code", 0) if is_googles else in_response)
    return found if isinstance(found, int) else 0


def _codes(error: BaseException) -> Iterator[str]:
    """Return the error's provider codes and the names of its classes, all in lower case."""
    body = getattr(error, "body", None)
    found: list[object] = [kind.__name__ for kind in type(error).__mro__]
    for fields in (body, _inside(body, "error"), _inside(getattr(error, "details", None), "error")):
        found += (_inside(fields, name) for name in ("code", "type", "status"))
    found += (_inside(each, "Error", "Code") for each in (body, getattr(error, "response", None)))
    found += (getattr(error, f"provider_error_{name}", None) for name in ("code", "type"))
    if type(error).__name__ in _WITH_CODE_IN_TEXT:
        found += _CODE_IN_TEXT.findall(str(error))
    return (each.lower() for each in found if isinstance(each, str))


def _inside(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value
