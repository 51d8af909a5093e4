"""An agent whose output is checked shows no words until they have passed."""

from dataclasses import dataclass

import agents
import pydantic_ai as pai
import pytest
from pydantic_ai.capabilities import AbstractCapability, Hooks, Instrumentation

from chat_state import TranscriptsConfig
from tests.agents.cases import MODEL, Ticket
from tests.agents.shop import FRAMEWORKS
from tests.support.events import mention
from tests.support.models import calls, says, thinks

pytestmark = pytest.mark.backends("memory")


@agents.output_guardrail
def passes(context, agent, output):
    return agents.GuardrailFunctionOutput(None, tripwire_triggered=False)


def checking_input(**options):
    passed = agents.GuardrailFunctionOutput(None, tripwire_triggered=False)
    return openai(input_guardrails=[agents.InputGuardrail(lambda *_: passed, **options)]), {}


def openai(name="shop", **options):
    tools = [agents.function_tool(look)]
    return agents.Agent(name, model="gpt-5.2", tools=tools, **options)


def pydantic(**options):
    return pai.Agent(MODEL, tools=[look], **options)


def look():
    return "seen"


def unchanged(text: str) -> str:
    return text


def with_validator(**options):
    (agent := pydantic(**options)).output_validator(lambda output: output)
    return agent


def in_a_circle():
    first = openai()
    first.handoffs.append(openai("other", handoffs=[first]))
    return first


@dataclass
class Judge(AbstractCapability):
    async def after_output_process(self, ctx, *, output, **_):
        return output


GUARDED = openai("billing", output_guardrails=[passes])
AFTER = Hooks(after_model_request=lambda ctx, *, response, **_: response)
BEFORE = Hooks(before_model_request=lambda ctx, request_context: request_context)
CASES = {
    "on the agent": lambda: (GUARDED, {}),
    "on a handoff": lambda: (openai(handoffs=[GUARDED]), {}),
    "two handoffs away": lambda: (
        openai(handoffs=[openai("b", handoffs=[agents.handoff(GUARDED)])]),
        {},
    ),
    "on the run": lambda: (openai(), {"run_config": agents.RunConfig(output_guardrails=[passes])}),
    "on the input, beside the request": checking_input,
    "none but on the input, before it": lambda: checking_input(run_in_parallel=False),
    "a validator": lambda: (with_validator(), {}),
    "a function": lambda: (pydantic(output_type=[pai.TextOutput(unchanged)]), {}),
    "the run's function": lambda: (pydantic(), {"output_type": pai.TextOutput(unchanged)}),
    "a capability": lambda: (pydantic(capabilities=[Judge()]), {}),
    "a wrapped capability": lambda: (pydantic(capabilities=[Judge().prefix_tools("a")]), {}),
    "a capability of the moment": lambda: (pydantic(capabilities=[lambda ctx: Judge()]), {}),
    "the run's hook": lambda: (pydantic(), {"capabilities": [AFTER]}),
    "none in a circle of handoffs": lambda: (in_a_circle(), {}),
    "none among other hooks": lambda: (pydantic(capabilities=[BEFORE, Instrumentation()]), {}),
}


@pytest.fixture
def read(make_bot):
    """Iterates over an agent's stream, and gives each piece with the draft at that moment."""

    def read(agent, options):
        framework = FRAMEWORKS["pydantic_ai" if isinstance(agent, pai.Agent) else "openai_agents"]
        bot, seen = make_bot(transcripts=TranscriptsConfig()), []

        @bot.on_message
        async def answer(thread, event):
            stream = framework.stream(thread, agent, event, **options)
            seen.extend([(piece, stream.draft()) async for piece in stream])

        bot.dispatch(mention())
        assert not bot.failed()
        return seen

    return read


@pytest.mark.parametrize("case", CASES)
def test_only_the_output_comes_and_it_comes_whole(read, model, case):
    model.script += [[thinks("Hm"), says("One moment"), calls("look")], says("It is sent")]
    pieces, drafts = zip(*read(*CASES[case]()), strict=True)
    if case.startswith("none"):
        assert pieces == ("One", " moment", "\n\nIt", " is", " sent")
    else:
        assert (pieces, drafts[-1].reasoning) == (("It is sent",), "")
    assert [tool.name for tool in drafts[-1].calls] == ["look"]


def test_an_output_that_a_validator_sends_back_is_never_shown(read, model):
    agent = pydantic(output_type=[Ticket, str])

    @agent.output_validator
    def not_13(output):
        if "13" in str(output):
            raise pai.ModelRetry("Another")
        return output

    agent_calls = calls("final_result", number=13)
    model.script += [says("It is 13"), agent_calls, says("It is 7")]
    [(piece, draft)] = read(agent, {"retries": 2})
    assert (piece, draft.calls) == ("It is 7", [])
