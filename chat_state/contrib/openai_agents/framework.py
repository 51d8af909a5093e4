"""Runs the agent, and goes on after each interruption that people have decided."""

from copy import copy
from typing import Any

from agents import Agent, FunctionTool, RunConfig, Runner, RunResult

from chat_state.contrib.agents import Framework, Reply, Run, as_text, call_of
from chat_state.contrib.openai_agents import interception
from chat_state.contrib.openai_agents.dialect import Items
from chat_state.contrib.openai_agents.levels import Level


class OpenAIAgents(Items, Framework[Agent[Any]]):
    async def answer(self, run: Run, agent: Agent[Any], options: dict[str, Any]) -> Reply:
        given = options.get("run_config")
        # The run gets its own config object, which tells its requests from a guardrail agent's.
        config = copy(given) if isinstance(given, RunConfig) else RunConfig(**given or {})
        config.group_id = config.group_id or run.cache_key  # The SDK makes its cache key of this.
        options["run_config"] = config
        if run.client.tools:
            agent = agent.clone(tools=[*agent.tools, *_tools_of(run)])

        async def invoke(items: list[Any]) -> Any:
            if config.reasoning_item_id_policy == "omit":
                items = [_without_id(i) if i.get("type") == "reasoning" else i for i in items]
            with interception.inside(top := Level(run, config)):
                try:
                    result = await Runner.run(agent, items, **options)
                    while await _go_on(top, result):
                        result = await Runner.run(agent, await _decided(top, result), **options)
                except Exception as error:
                    raise top.error_for_the_turn or error  # noqa: B904  # The SDK wraps it.
            return result.final_output

        return await run.answer(invoke)


def _tools_of(run: Run) -> list[FunctionTool]:
    async def hand_over(context: Any, arguments: str) -> str:
        result, error = run.client.outcome(context.tool_call_id)
        return as_text(result) if error is None else f"The tool failed: {error}"

    return [
        FunctionTool(*offered, hand_over, strict_json_schema=False, needs_approval=True)
        for offered in run.client.tools.values()
    ]


def _without_id(item: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in item.items() if key != "id"}


async def _go_on(top: Level, result: RunResult) -> bool:
    outputs = (item for item in result.new_items if item.type != "tool_approval_item")
    await top.note_results([item.to_input_item() for item in outputs])
    return bool(result.interruptions)


async def _decided(top: Level, result: RunResult) -> Any:
    """Return the SDK's run state, with each waiting call approved or rejected as people decided."""
    calls = [call_of(str(each.name), each.arguments) for each in result.interruptions]
    keys = top.keys_of(
        [(str(e.call_id), c) for e, c in zip(result.interruptions, calls, strict=True)]
    )
    refusals, state = await top.run.refusals(dict(zip(keys, calls, strict=True))), result.to_state()
    for key, interruption in zip(keys, result.interruptions, strict=True):
        if refusal := refusals[key]:
            state.reject(interruption, rejection_message=refusal)
        else:
            state.approve(interruption)
    return state
