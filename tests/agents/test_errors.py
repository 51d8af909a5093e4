"""No refusal, guardrail or error leaves a conversation stuck, and none is retried in vain."""

import agents
import pydantic_ai
import pytest
from langchain.agents import middleware
from pydantic_ai.capabilities import Hooks
from pydantic_ai.models.function import FunctionModel

from chat_state.exceptions import RetryLater
from chat_state.testing import advance
from tests.support.events import mention, texts
from tests.support.models import calls, lines, says, thinks

pytestmark = pytest.mark.backends("memory")
only_openai = pytest.mark.parametrize("shop", ["openai_agents"], indirect=True)
only_pydantic = pytest.mark.parametrize("shop", ["pydantic_ai"], indirect=True)


@pytest.mark.parametrize(("status", "sent"), [(400, 1), (401, 1), (403, 1)])
def test_how_often_a_request_is_sent(shop, model, status, sent):
    model.script += [status] * 20
    bot = shop.deploy()
    bot.dispatch(mention()), advance(bot, 1000)
    assert (len(model.requests), bot.failed()[0].attempt) == (sent, sent)


@pytest.mark.parametrize("status", [408, 500, 529])
def test_an_outage_is_waited_out_with_one_request_for_each_attempt(shop, model, status):
    model.script += [*[status] * 8, says("Back")]
    bot = shop.deploy()
    bot.dispatch(mention()), advance(bot, 1000)
    assert (len(model.requests), shop.thread.attempt, texts(shop.posted)) == (9, 9, ["Back"])


def test_an_outage_is_that_of_the_provider_and_model(shop, model):
    model.script += [529]
    bot = shop.deploy()
    bot.dispatch(mention())
    [turn] = bot.setup.turns.unfinished(bot.scope.conversation("c"))
    assert (turn.awaits_outage, turn.service) == (True, f"openai:{model.requests[0]['model']}")


def test_a_refused_history_is_sent_once_and_then_as_plain_text(shop, model):
    model.script += [[thinks(), calls("look_up", order=1)], says("Sent"), says("B"), says("C")]
    bot = shop.deploy()
    bot.dispatch(mention("a"))
    model.refuses = lambda text: '"function_call"' in text
    bot.dispatch(mention("b")), bot.dispatch(mention("c"))
    assert (texts(shop.posted), len(model.requests)) == (["Sent", "B", "C"], 5)
    for request in model.requests[-2:]:
        first, told, reply, *_ = lines(request)
        assert (first, reply) == ("user: a", "assistant: Sent") and "19.90" in told


def test_a_runs_own_results_are_shortened_if_they_are_refused(shop, model):
    @shop.tool
    async def fetch():
        shop.ran.append("fetch")
        return "x" * 150_000

    model.refuses = lambda text: len(text) > 400_000
    model.script += [[calls("fetch") for _ in range(3)], says("Read"), says("Yes")]
    bot = shop.deploy()
    bot.dispatch(mention("a")), bot.dispatch(mention("b"))
    assert (texts(shop.posted), len(shop.ran), len(model.requests)) == (["Read", "Yes"], 3, 4)


def test_a_message_that_is_refused_twice_fails_alone_and_is_left_out(shop, model):
    model.script += [calls("look_up", order=1), says("A"), says("C")]
    model.refuses = lambda text: "poison" in text
    bot = shop.deploy()
    for text in ("a", "poison", "c"):
        bot.dispatch(mention(text)), advance(bot, 1000)
    assert (texts(shop.posted), len(model.requests)) == (["A", "C"], 5)
    assert [(turn.event.text, turn.attempt) for turn in bot.failed()] == [("poison", 1)]
    assert lines(model.requests[-1])[:2] == ["user: a", "call look_up"]


def test_an_old_message_that_comes_to_be_refused_costs_one_turn(shop, model):
    model.script += [says("A"), says("C"), says("D")]
    bot = shop.deploy()
    bot.dispatch(mention("poison"))
    model.refuses = lambda text: "poison" in text
    for text in "bcd":
        bot.dispatch(mention(text))
    assert (texts(shop.posted), len(bot.failed())) == (["A", "C", "D"], 1)
    assert lines(model.requests[-1]) == ["user: c", "assistant: C", "user: d"]


def test_a_message_that_is_answered_on_retry_is_back_in_the_history(shop, model):
    model.script += [400, says("A"), says("B")]
    bot = shop.deploy()
    bot.dispatch(mention("a")), bot.retry_failed(), bot.dispatch(mention("b"))
    assert lines(model.requests[-1]) == ["user: a", "assistant: A", "user: b"]


def test_a_guardrail_that_trips_on_one_message_fails_only_that_turn(shop, model):
    @agents.input_guardrail(run_in_parallel=False)
    async def guard(context, agent, items):
        return agents.GuardrailFunctionOutput(None, tripwire_triggered="poison" in str(items))

    async def check(ctx, request_context):
        assert "poison" not in str(request_context.messages)
        return request_context

    @middleware.before_model
    async def check_state(state, runtime):
        assert "poison" not in str(state["messages"])

    if shop.is_graph:
        shop.middleware = [check_state]
    elif shop.is_openai:
        shop.options = {"input_guardrails": [guard]}
    else:
        shop.options = {"capabilities": [Hooks(before_model_request=check)]}
    model.script += [says("B")]
    bot = shop.deploy()
    for text in ("poison", "b"):
        bot.dispatch(mention(text)), advance(bot, 1000)
    assert (texts(shop.posted), lines(model.requests[-1])) == (["B"], ["user: b"])
    assert bot.failed()[0].attempt == (1 if shop.is_openai else 5)


def test_a_limit_fails_the_turn_at_once_with_the_frameworks_own_error(shop, model):
    model.script += [calls("look_up", order=1)]
    limit, error = {
        "pydantic_ai": ({"usage_limits": pydantic_ai.UsageLimits(request_limit=1)}, "UsageLimit"),
        "openai_agents": ({"max_turns": 1}, "MaxTurnsExceeded"),
        "langgraph": ({"config": {"recursion_limit": 2}}, "GraphRecursionError"),
    }[shop.name]
    bot = shop.deploy(**limit)
    bot.dispatch(mention()), advance(bot, 1000)
    [failed] = bot.failed()
    assert failed.attempt == 1 and error in failed.error


def test_an_outage_in_a_tool_reaches_the_turn_and_not_the_model(shop, model):
    @shop.tool
    def pay():
        if shop.thread.attempt == 1:
            raise RetryLater(500)
        return "paid"

    if shop.is_graph:
        shop.middleware = [middleware.ToolRetryMiddleware(max_retries=0)]
    elif not shop.is_openai:  # The other framework tells the model of errors by default.
        shop.options["capabilities"] = [Hooks(tool_execute_error=lambda ctx, **_: "It broke")]
    model.script += [calls("pay"), says("Paid")]
    bot = shop.deploy()
    bot.dispatch(mention())
    assert (advance(bot, 450), advance(bot, 50), lines(model.requests[-1])[-1]) == (
        0,
        1,
        "result: paid",
    )


@only_openai
def test_an_outage_of_a_nested_agent_repeats_none_of_its_calls(shop, model):
    inner = shop.agent()
    shop.agent = lambda: agents.Agent("outer", model="gpt-4o", tools=[inner.as_tool("shop", "")])
    model.script += [
        calls("shop", input="Look"),
        calls("look_up", order=1),
        529,
        says("Sent"),
        says("Ok"),
    ]
    bot = shop.deploy()
    bot.dispatch(mention()), advance(bot, 100)
    assert (shop.ran, lines(model.requests[-1])[-1]) == (["look_up 1"], "result: Sent")


@only_openai
def test_a_guardrails_own_agent_is_no_step_of_the_run(shop, model):
    @agents.input_guardrail(run_in_parallel=False)
    async def guard(context, agent, items):
        verdict = await agents.Runner.run(agents.Agent("judge", model="gpt-4o"), "Is it fine?")
        return agents.GuardrailFunctionOutput(None, verdict.final_output != "Fine")

    shop.options, shop.failures = {"input_guardrails": [guard]}, 1
    model.script += [says("Fine"), says("Hello"), says("Fine")]
    bot = shop.deploy()
    bot.dispatch(mention()), advance(bot, 100)
    assert (texts(bot.transcripts.list("web:U1")), bot.failed()) == (["hi", "Hello"], [])


@only_openai
@pytest.mark.parametrize("kind", ["custom", "on_stream"])
def test_what_cannot_be_replayed_is_refused_before_it_runs(shop, model, kind):
    if kind == "custom":
        tool = agents.CustomTool("raw", "", lambda context, text: shop.ran.append(text))
        model.script += [
            {"type": "custom_tool_call", "id": "ct_1", "call_id": "1", "name": "raw", "input": "x"}
        ]
    else:
        tool = shop.agent().as_tool("shop", "", on_stream=lambda event: None)
        model.script += [calls("shop", input="Look"), calls("look_up", order=1)]
    shop.agent = lambda: agents.Agent("outer", model="gpt-4o", tools=[tool])
    bot = shop.deploy()
    bot.dispatch(mention()), advance(bot, 1000)
    [failed] = bot.failed()
    assert (shop.ran, failed.attempt) == ([], 1) and kind in failed.error.splitlines()[-1]


@only_pydantic
def test_a_failure_in_a_paused_response_does_not_repeat_its_first_part(shop, make_bot):
    answers = ["suspended", 529, "complete"]

    def respond(messages, info):
        if (state := answers.pop(0)) == 529:
            raise pydantic_ai.ModelHTTPError(529, "model")
        return pydantic_ai.ModelResponse([pydantic_ai.TextPart(f"{state} ")], state=state)

    shop.agent = lambda: pydantic_ai.Agent(FunctionModel(respond))
    bot = shop.deploy()
    bot.dispatch(mention()), advance(bot, 100)
    assert texts(shop.posted) == ["suspended complete "]
