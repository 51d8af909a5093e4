"""``Framework``: what a module for an agent framework subclasses, to get ``run`` and ``stream``."""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

from pydantic_core import to_jsonable_python

from chat_state import Thread
from chat_state.contrib.agents.dialect import Dialect
from chat_state.contrib.agents.draft_builder import DraftBuilder
from chat_state.contrib.agents.reply import Reply
from chat_state.contrib.agents.run import Event, MakeQuestion, Run, RunOptions
from chat_state.contrib.agents.stream import Stream

AgentT = TypeVar("AgentT")


class Framework(Dialect, Generic[AgentT]):
    """The base class that connects an agent framework to turns.

    A subclass translates messages, as ``Dialect`` says, and runs an agent in ``answer``.
    """

    @abstractmethod
    async def answer(self, run: Run, agent: AgentT, options: dict[str, Any]) -> Reply:
        """Run the agent through ``run.answer``, and return the reply that it gives.

        ``options`` are the caller's keyword arguments for the framework's own run.
        """

    def prompt_as_json(self, prompt: Sequence[Any] | str) -> Any:
        """The caller's ``prompt``, as the content of a user's message."""
        return to_jsonable_python(prompt)

    async def run(
        self,
        thread: Thread,
        agent: AgentT,
        event: Event,
        *,
        prompt: Sequence[Any] | str = (),
        history: int = 50,
        history_size: int = 200_000,
        name: str = "agent",
        approval: Mapping[str, Any] | None = None,
        ask: MakeQuestion | None = None,
        **options: Any,
    ) -> Reply:
        """Answer a message, or go on after a click on ``on_action(name)``.

        ``prompt`` adds to the turn's messages, as images do. ``approval`` has options for
        ``thread.approval``, ``ask`` words its question, and the rest go to the framework's own run.
        """
        given = RunOptions(prompt, history, history_size, name, approval, ask)
        return await self._start(thread, agent, event, given, options, None)

    def stream(
        self,
        thread: Thread,
        agent: AgentT,
        event: Event,
        *,
        prompt: Sequence[Any] | str = (),
        history: int = 50,
        history_size: int = 200_000,
        name: str = "agent",
        approval: Mapping[str, Any] | None = None,
        ask: MakeQuestion | None = None,
        client_tools: Collection[str] = (),
        **options: Any,
    ) -> Stream:
        """As ``run``, but the answer comes while it is written. Give it to ``thread.areply``.

        ``client_tools`` names the tools of a web chat's own client that the model may call.
        """
        given = RunOptions(prompt, history, history_size, name, approval, ask, client_tools)
        return Stream(partial(self._start, thread, agent, event, given, options))

    async def _start(
        self,
        thread: Thread,
        agent: AgentT,
        event: Event,
        given: RunOptions,
        options: dict[str, Any],
        draft_builder: DraftBuilder | None,
    ) -> Reply:
        given = given._replace(prompt=given.prompt and self.prompt_as_json(given.prompt))
        return await self.answer(Run(thread, event, self, given, draft_builder), agent, options)
