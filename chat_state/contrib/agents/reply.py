"""What ``run`` gives its caller."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Call(NamedTuple):
    """A model's call of a tool. Its ``str`` shows exactly what would run."""

    name: str
    arguments: Any
    """A dict, unless the model's JSON was broken."""

    def __str__(self) -> str:
        return _printable(f"{self.name}({json.dumps(self.arguments, ensure_ascii=False)})")


def shown_id(run_id: str, number: int | str, call_id: str) -> str:
    """Return a page's id for a call in response ``number``. A provider's own ids may repeat."""
    return f"{run_id}-{number}-{call_id}"


def printable_json(value: object) -> str:
    return _printable(json.dumps(value, ensure_ascii=False))


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else json.dumps(char)[1:-1] for char in text)


def call_of(name: str, arguments: Any) -> Call:
    """Build a ``Call`` from arguments as a provider sends them, which is mostly JSON text."""
    try:
        return Call(
            name, json.loads(arguments or "{}") if isinstance(arguments, str | None) else arguments
        )
    except ValueError:
        return Call(name, arguments)


@dataclass(frozen=True)
class Usage:
    """The model requests and tokens of one turn of a run. Its turns add up to the run's total."""

    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0


@dataclass(frozen=True)
class Reply:
    """The agent's answer or question, for the handler to post. It is in the transcript already."""

    text: str
    buttons: dict[str, str] = field(default_factory=dict)
    """Tokens for "approve" and "deny", if ``text`` asks for an approval."""
    output: Any = None
    """The agent's own output, once it has finished."""
    usage: Usage = Usage()
