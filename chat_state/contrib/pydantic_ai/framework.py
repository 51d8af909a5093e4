"""Runs the agent, with the capabilities that make its requests and its calls steps."""

from collections.abc import Sequence
from typing import Any

from pydantic_ai import Agent, ModelRequest, RunUsage, UserPromptPart
from pydantic_ai.capabilities import ReinjectSystemPrompt

from chat_state.contrib.agents import Framework, Reply, Run
from chat_state.contrib.pydantic_ai.dialect import Messages, dump, load
from chat_state.contrib.pydantic_ai.inner_agents import counting_inner_agents
from chat_state.contrib.pydantic_ai.requests import Requests
from chat_state.contrib.pydantic_ai.tools import Tools, toolset_of


class PydanticAI(Messages, Framework[Agent[Any, Any]]):
    def prompt_as_json(self, prompt: Sequence[Any] | str) -> Any:
        [request] = dump([ModelRequest([UserPromptPart(prompt)])])
        return request["parts"][0]["content"]

    async def answer(self, run: Run, agent: Agent[Any, Any], options: dict[str, Any]) -> Reply:
        theirs, counted = options.pop("capabilities", None) or (), options.pop("usage", None)
        if run.client.tools:
            options["toolsets"] = [*(options.get("toolsets") or ()), toolset_of(run)]

        async def invoke(messages: list[Any]) -> Any:
            # A replay must not count again what an earlier turn has added to the caller's usage.
            usage = RunUsage() + counted if counted and not run.steps.carried else RunUsage()
            requests = Requests(run, messages, usage, options.get("output_type"))
            capabilities = [Tools(run, requests), ReinjectSystemPrompt(), *theirs, requests]
            try:
                with Agent.using_thread_executor(run.executor()), counting_inner_agents(run):
                    result = await agent.run(
                        message_history=load(messages),
                        capabilities=capabilities,
                        usage=usage,
                        **options,
                    )
            finally:
                spent[:] = [usage - requests.usage_before]
            if isinstance(last := result.all_messages()[-1], ModelRequest):
                await run.notes.request(requests.count, dump([last]))
            return result.output

        spent: list[RunUsage] = []
        try:
            return await run.answer(invoke)
        finally:
            if counted is not None and spent:
                counted.incr(spent[0])
