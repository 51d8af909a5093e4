"""One table of providers' errors, for each framework, streamed and not."""

import time

import anthropic
import httpx2
import pydantic_ai
import pytest

from chat_state import Retry, TranscriptsConfig
from chat_state.runtime.causes import cause_of
from chat_state.testing import advance, capture_replies
from tests.support.events import mention
from tests.support.models import Fails, lines, says

NO_CREDIT = "Your credit balance is too low to access the Anthropic API."
ON_THE_WIRE = {
    "overloaded": (Fails(529, "overloaded_error"), "busy"),
    "rate limit": (Fails(429, "rate_limit_exceeded"), "busy"),
    "failed response": (Fails(200, "server_error"), "busy"),
    "error event": (Fails(200, "rate_limit_exceeded", event="error"), "busy"),
    "overflow": (Fails(400, "context_length_exceeded"), "refused"),
    "overflow in a 200": (Fails(200, "context_length_exceeded"), "refused"),
    "overflow event": (Fails(200, "context_length_exceeded", event="error"), "refused"),
    "quota": (Fails(429, "insufficient_quota"), "no credit"),
    "quota in a 200": (Fails(200, "insufficient_quota"), "no credit"),
    "credit": (Fails(400, "invalid_request_error", NO_CREDIT), "no credit"),
    "402": (Fails(402, "payment"), "no credit"),
    "key": (Fails(401, "invalid_api_key"), "misconfigured"),
}


@pytest.fixture(params=["run", "stream"])
def deploy(request, shop, make_bot):
    def deploy(**options):
        bot = make_bot(transcripts=TranscriptsConfig(), retry=Retry(attempts=2))
        agent = shop.agent()

        @bot.on_message
        async def answer(thread, event):
            if request.param == "run":
                await shop.framework.run(thread, agent, event, **options)
            else:
                await thread.areply(shop.framework.stream(thread, agent, event, **options))

        return bot

    return deploy


@pytest.mark.backends("memory")
@pytest.mark.parametrize("name", ON_THE_WIRE)
def test_an_error_is_judged_by_its_cause(deploy, model, name):
    (error, cause), bot = ON_THE_WIRE[name], deploy()
    model.script += [*[error] * (3 if cause == "busy" else 1), says("A"), says("B")]
    with capture_replies(bot):
        for number in range(12):
            bot.thread("c").transcript.append(f"earlier {number}")
        bot.dispatch(mention("a")), advance(bot, 2000)
        sizes, failed = [len(each["input"]) for each in model.requests], bot.failed()
        bot.dispatch(mention("b"))
    if cause == "busy":  # It is waited out, though it comes more often than the turn has attempts.
        assert (len(sizes), failed) == (4, [])
    elif cause == "refused":
        assert sizes[1] < sizes[0] and not failed
    else:
        assert (len(sizes), failed[0].attempt) == (1, 1)
    assert "user: a" in lines(model.requests[-1])
    assert bot.usage()[0].requests == 2 - bool(failed)


@pytest.mark.backends("memory")
@pytest.mark.parametrize("shop", ["pydantic_ai"], indirect=True)
def test_a_model_that_is_too_slow_is_waited_out(deploy, model, request):
    setting = "first_event_timeout" if "stream" in request.node.name else "request_timeout"
    model.script += [*[lambda: time.sleep(3) or says("Late")] * 2, says("A")]
    bot = deploy(model_settings={setting: 1})
    with capture_replies(bot):
        bot.dispatch(mention("a")), advance(bot, 2000)
    assert bot.transcripts.list("web:U1")[-1].text == "A" and bot.usage()[0].estimated >= 2


def from_anthropic(status, kind, message="no"):
    """Inside a stream, its client gives the 200 as the status."""
    response = httpx2.Response(status, request=httpx2.Request("POST", "http://127.0.0.1"))
    body = {"type": "error", "error": {"type": kind, "message": message}}
    return anthropic.APIStatusError(str(body), response=response, body=body)


def from_google(code, status, message="no"):
    """With the attributes of ``google.genai.errors.APIError``."""
    details = {"error": {"code": code, "status": status, "message": message}}
    vars(error := Exception(details)).update(code=code, status=status, details=details)
    return error


def from_bedrock(status, code):
    """With those of botocore's ``ClientError``. Inside a stream, the code starts in lower case."""
    error = Exception(code)
    error.response = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
    return error


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (from_anthropic(200, "overloaded_error"), "busy"),
        (from_anthropic(200, "api_error"), "busy"),
        (from_anthropic(200, "invalid_request_error", "prompt is too long"), "refused"),
        (from_anthropic(400, "invalid_request_error", NO_CREDIT), "no credit"),
        (from_anthropic(402, "billing_error"), "no credit"),
        (from_anthropic(413, "request_too_large"), "refused"),
        (from_anthropic(403, "permission_error"), "misconfigured"),
        (from_google(429, "RESOURCE_EXHAUSTED", "RequestsPerMinute"), "busy"),
        (from_google(429, "RESOURCE_EXHAUSTED", "GenerateRequestsPerDayPerProject"), "no credit"),
        (from_google(503, "UNAVAILABLE"), "busy"),
        (from_google(400, "INVALID_ARGUMENT", "The input token count exceeds"), "refused"),
        (from_google(400, "INVALID_ARGUMENT", "API key not valid."), "misconfigured"),
        (from_google(400, "FAILED_PRECONDITION"), "misconfigured"),
        (from_bedrock(429, "ThrottlingException"), "busy"),
        (from_bedrock(200, "throttlingException"), "busy"),
        (from_bedrock(424, "ModelStreamErrorException"), "busy"),
        (from_bedrock(400, "ServiceQuotaExceededException"), "no credit"),
        (from_bedrock(400, "ValidationException"), "refused"),
        (from_bedrock(403, "AccessDeniedException"), "misconfigured"),
        (pydantic_ai.ModelRequestTimeout("m", 1), "unreachable"),
        (ExceptionGroup("", [from_google(503, ""), from_bedrock(403, "")]), "busy"),
        (KeyError("server_error"), None),
    ],
)
def test_other_providers_errors(error, cause):
    wrapper = RuntimeError()
    wrapper.__cause__ = error
    assert cause_of(error) == cause_of(wrapper) == cause
