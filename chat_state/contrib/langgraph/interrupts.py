"""Asks a person about each of a graph's interrupts, and resumes it with what they decide."""

from typing import Any, TypedDict

from langgraph.types import Interrupt
from pydantic_core import to_jsonable_python

from chat_state.contrib.agents import Call, Run, question
from chat_state.contrib.langgraph.transcription import Transcription

_OWN = "interrupt"
"""The name of the call that stands for a node's or a tool's own ``interrupt``."""


class Waiting(TypedDict):
    """An interrupt, as JSON."""

    id: str
    form: str
    """"batch" or "call" for those of LangChain's middleware, or else "own"."""
    calls: dict[str, Any]


def describe(interrupts: list[Interrupt], transcription: Transcription, run: Run) -> list[Waiting]:
    """Return a graph's interrupts as JSON, each with the calls that it asks about."""
    # An equal call of another subgraph may be open, and its decision is not this one's.
    decided = run.approvals.decisions
    unclaimed = {key: call for key, call in transcription.open_calls.items() if key not in decided}
    described = []
    for each in interrupts:
        value = to_jsonable_python(each.value, fallback=str)
        own_key = f"{_OWN} 0 {each.id}"  # As in ``tool_key``, with no response's number.
        fields, calls = value if isinstance(value, dict) else {}, {}
        if {"action_requests", "review_configs"} <= fields.keys():
            form = "batch"
            for index, request in enumerate(fields["action_requests"]):
                call = Call(request["name"], request["args"])
                key = next((k for k, c in unclaimed.items() if c == call), f"{own_key} {index}")
                calls[key] = unclaimed.pop(key, call)
        elif fields.get("type") == "tool_approval":
            form, key = "call", transcription.key_of(fields["tool_call_id"])
            calls[key] = Call(fields["name"], fields["args"])
        else:
            form, calls[own_key] = "own", Call(_OWN, value)
        described.append(Waiting(id=each.id, form=form, calls={k: [*c] for k, c in calls.items()}))
    return described


def are_decided(run: Run, waiting: list[Waiting]) -> bool:
    return all(key in run.approvals.decisions for each in waiting for key in each["calls"])


async def resumes(run: Run, waiting: list[Waiting]) -> dict[str, Any]:
    """Return the value that resumes each interrupt, by its id.

    Unless all calls are decided, this ends the run with a question.
    """
    calls = {key: Call(*call) for each in waiting for key, call in each["calls"].items()}
    refusals, values = await run.refusals(calls), dict[str, Any]()
    for each in waiting:
        own = [refusals[key] for key in each["calls"]]
        decisions = [{"type": "reject", "message": r} if r else {"type": "approve"} for r in own]
        forms = {"batch": {"decisions": decisions}, "call": decisions[0], "own": not own[0]}
        values[each["id"]] = forms[each["form"]]
    return values


def own_keys(waiting: list[Waiting]) -> list[str]:
    """Return the keys of the interrupts' calls that no tool's result will answer."""
    return [key for each in waiting for key in each["calls"] if key.startswith(_OWN)]


def question_for(calls: list[Call]) -> str:
    """Return the approval's question. An interrupt whose value is text asks in its own words."""
    worded = [call for call in calls if call.name == _OWN and isinstance(call.arguments, str)]
    others = [call for call in calls if call not in worded]
    return "\n\n".join([*(call.arguments for call in worded), *[question(others)] * bool(others)])
