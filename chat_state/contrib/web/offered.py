"""The definitions of a client's own tools, as either protocol sends them."""

from typing import Any

from pydantic import BaseModel, Field

from chat_state.contrib.agents import Offered
from chat_state.contrib.platforms import parse

_MOST = 128
_NO_PARAMETERS = {"type": "object", "properties": {}}


class _Tool(BaseModel):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Tools(BaseModel):
    tools: list[_Tool] = Field(max_length=_MOST, fail_fast=True)


def offered_tools(given: list[Any], protocol: str) -> list[Offered]:
    tools = parse(_Tools, {"tools": given}, protocol).tools
    return [Offered(t.name, t.description or "", t.parameters or _NO_PARAMETERS) for t in tools]
