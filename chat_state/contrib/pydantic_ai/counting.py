"""Tells a ``Request`` what a pydantic-ai model has written, and what its provider has billed."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from pydantic_ai import ModelResponse
from pydantic_ai.models import Model, StreamedResponse
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel

from chat_state.contrib.agents import Request, Tokens


def names_of(model: Model) -> list[str]:
    """Return the "provider:model" name of a model, or of each of its fallbacks."""
    if isinstance(model, FallbackModel):
        return [name for each in model.models for name in names_of(each)]
    return names_of(model.wrapped) if isinstance(model, WrapperModel) else [model.model_id]


def count(request: Request, model: Model, response: ModelResponse) -> None:
    """Give ``request`` a response's usage, and which fallback model answered.

    A provider may answer under a longer name, with a date.
    """
    names, answered = names_of(model), f"{response.provider_name}:{response.model_name}"
    matching = max((name for name in names if answered.startswith(name)), key=len, default=answered)
    usage = response.usage
    cached = usage.cache_read_tokens, usage.cache_write_tokens
    tokens = Tokens(usage.input_tokens, usage.output_tokens, *cached)
    request.used(tokens, matching if len(names) > 1 else None)
    _note_output(request, response)


@asynccontextmanager
async def noting_output(
    request: Request, opening: AbstractAsyncContextManager[StreamedResponse]
) -> AsyncIterator[StreamedResponse]:
    """Open a stream. However it ends, ``request`` gets what had come, for an estimate."""
    async with opening as stream:
        try:
            yield stream
        finally:
            _note_output(request, stream.get())


def _note_output(request: Request, response: ModelResponse) -> None:
    written = (getattr(part, "content", getattr(part, "args", "")) for part in response.parts)
    request.set_output("".join(str(each or "") for each in written))
