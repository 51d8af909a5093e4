"""Counts the requests of the agents that a run's tools, hooks and validators run themselves.

pydantic-ai passes no capability on to such an agent, so ``Agent.iter``, which each run goes
through, is wrapped. Outside our runs, the wrapper changes nothing.
"""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from typing import Any

from pydantic_ai import Agent, ModelResponse
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.models import Model, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel

from chat_state.contrib.agents import Request, Run, keep_from_inner_turns
from chat_state.contrib.pydantic_ai.counting import count, names_of, noting_output
from chat_state.contrib.pydantic_ai.requests import Requests

_outer_run: ContextVar[Run | None] = ContextVar("chat_state_pydantic_ai", default=None)
keep_from_inner_turns(_outer_run)
_their_iter = Agent.iter


@contextmanager
def counting_inner_agents(run: Run) -> Iterator[None]:
    """In this block, each agent's requests count for ``run``, and are held to its budgets."""
    token = _outer_run.set(run)
    try:
        yield
    finally:
        _outer_run.reset(token)


@dataclass
class _Counting(AbstractCapability[Any]):
    run: Run

    def get_wrapper_model(self, model: Model) -> Model:
        return _Counted(model, self.run)


class _Counted(WrapperModel):
    def __init__(self, wrapped: Model, run: Run) -> None:
        super().__init__(wrapped)
        self._run = run

    def _request(self, messages: Any) -> Request:
        return self._run.request(names_of(self.wrapped), messages, is_main=False)

    async def request(self, messages: Any, *args: Any, **kwargs: Any) -> ModelResponse:
        async with self._request(messages) as request:
            response = await self.wrapped.request(messages, *args, **kwargs)
            count(request, self.wrapped, response)
        return response

    @asynccontextmanager
    async def request_stream(
        self, messages: Any, *args: Any, **kwargs: Any
    ) -> AsyncIterator[StreamedResponse]:
        async with self._request(messages) as request:
            opening = self.wrapped.request_stream(messages, *args, **kwargs)
            async with noting_output(request, opening) as stream:
                yield stream
            if (response := stream.get()).state != "incomplete":
                count(request, self.wrapped, response)


@wraps(_their_iter)
def _iter(agent: Agent[Any, Any], *args: Any, **kwargs: Any) -> Any:
    theirs = kwargs.get("capabilities") or ()
    if (run := _outer_run.get()) and not any(isinstance(each, Requests) for each in theirs):
        kwargs["capabilities"] = [*theirs, _Counting(run)]
    return _their_iter(agent, *args, **kwargs)


Agent.iter = _iter  # type: ignore[method-assign,assignment]
