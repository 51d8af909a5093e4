"""The capability that makes each tool call and output function a step."""

from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import ValidationError
from pydantic_ai import (
    ApprovalRequired,
    CallDeferred,
    FunctionToolset,
    ModelRequest,
    ModelRetry,
    RunUsage,
    Tool,
    ToolCallPart,
    ToolReturn,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.exceptions import SkipToolExecution, ToolFailed, ToolFailedError, ToolRetryError
from pydantic_core import to_jsonable_python

from chat_state.contrib.agents import CannotReplay, Record, Run, keep_value, restore_value
from chat_state.contrib.pydantic_ai.dialect import dump, fields_of, load
from chat_state.contrib.pydantic_ai.requests import Requests

_FRAMEWORKS_OWN = ("tool-search", "capability-load")
"""The kinds of tool that change the run itself, so a replay needs them to run."""
_DEFERRALS = (ApprovalRequired, CallDeferred)
_SETBACKS = (ModelRetry, ToolRetryError, ToolFailed, ToolFailedError, ValidationError)
"""The errors that a run goes on from."""


@dataclass
class Tools(AbstractCapability[Any]):
    """The capability that makes each tool call and output function a step.

    It wraps the user's capabilities, so a step has what their hooks made of a call.
    """

    run: Run
    requests: Requests

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost")

    async def wrap_tool_execute(
        self, ctx: Any, *, call: ToolCallPart, tool_def: Any, args: Any, handler: Any
    ) -> Any:
        if tool_def.tool_kind in _FRAMEWORKS_OWN:
            return await handler(args)
        step = key = self.requests.key_of(call.tool_call_id)
        is_deferred = "deferral" in (await self.run.steps.find(key) or ())
        if (refusal := self.run.approvals.refusal(key)) and not is_deferred:
            return refusal
        if ctx.tool_call_approved or not is_deferred:
            self.run.approvals.taken(key)
            step += " approved" * is_deferred

        async def execute() -> Any:
            try:
                return await handler(args)
            finally:
                if (outage := self.requests.outages.get(call.tool_call_id)) is not None:
                    raise outage

        describe = partial(_record_of_result, call)
        return await self._once(step, call.tool_call_id, execute, describe, partial(_replay, call))

    async def wrap_output_process(
        self, ctx: Any, *, output_context: Any, output: Any, handler: Any
    ) -> Any:
        if not output_context.has_function or ctx.partial_output:
            return await handler(output)

        def replay(record: Record) -> Any:
            if "value" not in record:
                raise ModelRetry(str(record["result"]))
            try:
                return restore_value(record["value"], output)
            except LookupError:
                raise CannotReplay(
                    f"The output function {output_context.function_name} ran, but its result "
                    "cannot be kept. Return JSON, a row, or a type that pydantic takes."
                ) from None

        call = output_context.tool_call
        key = f"output {self.requests.count} {call.tool_call_id if call else ''}"
        return await self._once(
            key, None, partial(handler, output), lambda value: {"value": keep_value(value)}, replay
        )

    async def _once(
        self,
        key: str,
        call_id: str | None,
        work: Callable[[], Awaitable[Any]],
        describe: Callable[[Any], Record],
        replay: Callable[[Record], Any],
    ) -> Any:
        outcome: Future[Any] = Future()

        async def perform() -> Record:
            try:
                outcome.set_result(await work())
                record = describe(outcome.result())
            except _DEFERRALS + _SETBACKS as error:
                outcome.set_exception(error)
                record = _record_of_error(error)
            finally:
                usage = self._delegated_usage()
            return record | usage

        record, is_new = await self.run.tool(key, perform, call_id)
        if is_new:
            return outcome.result()
        if "usage" in record and not outcome.done():
            requests, input_tokens, output_tokens = record["usage"]
            usage = RunUsage(
                requests=requests, input_tokens=input_tokens, output_tokens=output_tokens
            )
            self.requests.usage.incr(usage)
            self.requests.usage_seen = self.requests.usage_seen + usage
        return replay(record)

    def _delegated_usage(self) -> Record:
        """What agents inside tools have added to the run's usage since the last step.

        A replay adds it again, so that the run's own limits hold as they did.
        """
        requests = self.requests
        new, requests.usage_seen = requests.usage - requests.usage_seen, copy(requests.usage)
        numbers = [new.requests, new.input_tokens, new.output_tokens]
        return {"usage": numbers} if new.requests else {}


def toolset_of(run: Run) -> FunctionToolset[Any]:
    async def hand_over(ctx: Any, /, **arguments: Any) -> Any:
        result, error = run.client.outcome(ctx.tool_call_id)
        if error is not None:
            raise ToolFailed(error)
        return result

    return FunctionToolset(
        [
            Tool.from_schema(hand_over, *offered, takes_ctx=True, requires_approval=True)
            for offered in run.client.tools.values()
        ]
    )


def _record_of_result(call: ToolCallPart, result: Any) -> Record:
    whole = result if isinstance(result, ToolReturn) else ToolReturn(result)
    value = ToolReturnPart(
        call.tool_name, whole.return_value, tool_kind=call.tool_kind, metadata=whole.metadata
    )
    try:
        part, extra = dump([ModelRequest([value, UserPromptPart(whole.content or "")])])[0]["parts"]
    except ValueError as error:
        return {"not_kept": f"{error}. {call.tool_name} must return what the model can be sent."}
    record = {"result": part["content"], "fields": fields_of(part), "tools": whole.tools}
    return record | ({"files": extra["content"]} if extra["content"] else {})


def _record_of_error(error: Exception) -> Record:
    if isinstance(error, _DEFERRALS):
        metadata = to_jsonable_python(error.metadata, fallback=str)
        return {"deferral": getattr(error, "kind", "approval"), "metadata": metadata}
    if isinstance(error, ToolRetryError | ToolFailedError):
        given = error.tool_retry if isinstance(error, ToolRetryError) else error.tool_failed
        [part] = dump([ModelRequest([given])])[0]["parts"]
        return {"result": part["content"], "fields": fields_of(part)}
    outcome = "failed" if isinstance(error, ToolFailed) else "retried"
    return {"result": getattr(error, "message", str(error)), "fields": {"outcome": outcome}}


def _replay(call: ToolCallPart, record: Record) -> Any:
    """Replay a recorded call, by raising the exception that gives pydantic-ai its outcome.

    Each of these exceptions has pydantic-ai count the call against its limits, as the first time.
    """
    if kind := record.get("deferral"):
        metadata = record["metadata"]
        raise (
            ApprovalRequired(metadata) if kind == "approval" else CallDeferred(metadata, kind=kind)
        )
    fields, extra = record.get("fields", {}), record.get("files", "")
    part = {"part_kind": "tool-return", "tool_name": call.tool_name, "content": record["result"]}
    parts = [part | fields, {"part_kind": "user-prompt", "content": extra}]
    value, prompt = load([{"kind": "request", "parts": parts}])[0].parts
    if value.outcome == "failed":
        raise ToolFailed(str(value.content))
    if value.outcome == "retried":
        value.tool_call_id = call.tool_call_id
        raise ModelRetry(value.content) if isinstance(value.content, str) else ToolRetryError(value)
    raise SkipToolExecution(
        ToolReturn(
            value.content,
            content=prompt.content or None,
            metadata=value.metadata,
            tools=record.get("tools"),
        )
    )
