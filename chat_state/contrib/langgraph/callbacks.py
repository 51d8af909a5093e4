"""Counts each request that a graph makes to a chat model, and shows the words of its answer."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langgraph.constants import TAG_NOSTREAM

from chat_state.contrib.agents import CutShort, Request, Run, Tokens, must_reach_the_turn
from chat_state.contrib.langgraph.checkpointer import Checkpointer
from chat_state.contrib.langgraph.shape import GraphInfo
from chat_state.exceptions import OverBudget


def _sync_or_async(method: Callable[..., Awaitable[None]]) -> Any:
    """Make an async callback a sync one when it is used from a thread with no event loop.

    In a sync node's thread, LangChain would swallow a coroutine's error.
    """

    def get(self: "Callbacks") -> Callable[..., Any]:
        bound = method.__get__(self)
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            return lambda *args, **kwargs: asyncio.run_coroutine_threadsafe(
                bound(*args, **kwargs), self._loop
            ).result()
        return bound  # type: ignore[no-any-return]

    return property(get)


class Callbacks(BaseCallbackHandler):
    raise_error = run_inline = True
    ignore_chain = ignore_retriever = ignore_custom_event = True

    def __init__(self, run: Run, shape: GraphInfo, checkpointer: Checkpointer) -> None:
        self._run, self._shape, self._checkpointer = run, shape, checkpointer
        self._loop = asyncio.get_running_loop()
        self._requests: dict[UUID, Request] = {}
        self._refused: dict[UUID, Request] = {}
        """The requests that were over budget. LangChain still makes a sync one in an async node."""
        self.over_budget: OverBudget | None = None
        """The budget error, which ends the run when its node ends, even if it was swallowed.

        LangChain or a middleware may swallow it.
        """
        self._shown: UUID | None = None
        """The request whose words are being shown."""
        self.model_errors: list[BaseException] = []
        self.error_for_the_turn: BaseException | None = None
        """An error that a tool has raised, and that the model must not be shown."""

    async def end_all(self) -> None:
        """End and record the requests that the run's end has cut short."""
        while self._requests:
            await self._requests.popitem()[1].end(asyncio.CancelledError())

    @_sync_or_async
    async def on_chat_model_start(
        self, serialized: Any, messages: Any, *, run_id: UUID, tags: Any, metadata: Any, **_: Any
    ) -> None:
        model = f"{metadata.get('ls_provider', '')}:{metadata.get('ls_model_name', '')}"
        request = self._run.request([model], [each.content for each in messages[0]])
        try:
            await request.begin()
        except OverBudget as error:
            self.over_budget, self._refused[run_id] = error, request
            raise
        self._requests[run_id] = request
        if (draft_builder := self._run.draft_builder) and self._shown is None:
            # A sync call in an async node blocks our loop, and LangChain calls this on another.
            can_show = asyncio.get_running_loop() is self._loop and TAG_NOSTREAM not in (tags or ())
            if can_show and self._shape.may_show(metadata.get("langgraph_checkpoint_ns", "")):
                self._shown = run_id
                draft_builder.begin()

    @_sync_or_async
    async def on_llm_new_token(self, token: Any, *, chunk: Any, run_id: UUID, **_: Any) -> None:
        request, message = self._requests.get(run_id), getattr(chunk, "message", None)
        if not (request and message):
            return
        words = str(message.text)
        blocks = () if words else message.content_blocks
        request.heard(words + "".join(b.get("reasoning") or b.get("args") or "" for b in blocks))
        if (draft_builder := self._run.draft_builder) and run_id == self._shown:
            if words:
                await draft_builder.add(words)
            for block in (each for each in blocks if each.get("reasoning")):
                await draft_builder.think(block["reasoning"], block.get("index"))

    @_sync_or_async
    async def on_llm_end(self, response: Any, *, run_id: UUID, **_: Any) -> None:
        if not (request := self._ended(run_id)):
            return
        [[generation, *_others], *_prompts] = response.generations
        usage = generation.message.usage_metadata or {}
        if usage.get("total_cost") == 0:  # That is how LangChain marks an answer from its cache.
            return
        details = usage.get("input_token_details", {})
        tokens = Tokens(
            usage.get("input_tokens", 0),
            usage.get("output_tokens", 0),
            details.get("cache_read") or 0,
            details.get("cache_creation") or 0,
        )
        request.set_output(generation.text)
        request.used(tokens)
        if _is_cut_short(generation):
            self.model_errors.append(error := CutShort())
            await request.end(error)
            raise error
        await request.end()
        record = self._checkpointer.with_next_record
        sums = zip(record.get("usage", (0, 0, 0)), (1, *tokens[:2]), strict=True)
        record["usage"] = [*map(sum, sums)]

    @_sync_or_async
    async def on_llm_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        if request := self._ended(run_id):
            self.model_errors.append(error)
            await request.end(error)

    def on_tool_error(self, error: BaseException, **_: Any) -> None:
        if self.error_for_the_turn is None and must_reach_the_turn(error):
            self.error_for_the_turn = error

    def _ended(self, run_id: UUID) -> Request | None:
        self._shown = None if self._shown == run_id else self._shown
        return self._requests.pop(run_id, None) or self._refused.pop(run_id, None)


def _is_cut_short(generation: Any) -> bool:
    """Whether an OpenAI or Anthropic response lacks the stop reason that ends a whole one.

    LangChain takes a stream that has merely stopped for a whole response.
    """
    said = {**generation.message.response_metadata, **(generation.generation_info or {})}
    has_ended = any(said.get(name) for name in ("finish_reason", "stop_reason", "status"))
    return said.get("model_provider") in ("openai", "anthropic") and not has_ended


class StreamingCallbacks(Callbacks):
    """Callbacks that make LangChain stream, which it does if any handler has these two methods."""

    def tap_output_aiter(self, run_id: UUID, output: Any) -> Any:
        return output

    def tap_output_iter(self, run_id: UUID, output: Any) -> Any:
        return output
