"""Streams one request, so that the run around it is the same as in ``run``."""

from contextlib import aclosing
from typing import Any

from agents import ModelResponse, Usage
from agents.models._response_terminal import (
    response_error_event_failure_error,
    response_terminal_failure_error,
)
from agents.models.fake_id import normalize_response_id
from agents.usage import _response_usage_to_usage

from chat_state.contrib.agents import CutShort, DraftBuilder, Request, Tokens


def tokens_of(usage: Usage) -> Tokens:
    details = usage.input_tokens_details
    written = getattr(details, "cache_write_tokens", 0) or 0
    return Tokens(usage.input_tokens, usage.output_tokens, details.cached_tokens or 0, written)


async def streamed(
    model: Any, draft_builder: DraftBuilder, counted: Request, /, **request: Any
) -> ModelResponse:
    """Stream a request into the draft. The arguments and result are those of ``get_response``."""
    schema, response, items = request["output_schema"], None, []
    draft_builder.begin()
    async with aclosing(model.stream_response(**request)) as events:
        async for event in events:
            if isinstance(delta := getattr(event, "delta", None), str):
                counted.heard(delta)
            if event.type == "response.output_text.delta" and (
                not schema or schema.is_plain_text()
            ):
                await draft_builder.add(event.delta)
            elif event.type == "response.reasoning_summary_text.delta":
                await draft_builder.think(event.delta, (event.output_index, event.summary_index))
            elif event.type == "response.reasoning_text.delta":
                await draft_builder.think(
                    event.delta, (event.output_index, "text", event.content_index)
                )
            elif event.type == "response.output_item.done":
                items.append(event.item)
            elif event.type == "response.completed":
                response = event.response
            elif event.type in ("response.incomplete", "response.failed"):
                if event.response.usage:
                    counted.used(tokens_of(_response_usage_to_usage(event.response.usage)))
                raise response_terminal_failure_error(event.type, event.response)
            elif event.type in ("error", "response.error"):
                raise response_error_event_failure_error(event.type, event)
    if response is None:
        raise CutShort
    usage = _response_usage_to_usage(response.usage) if response.usage else Usage(requests=1)
    return ModelResponse._from_provider_output(
        output=response.output or items, usage=usage, response_id=normalize_response_id(response.id)
    )
