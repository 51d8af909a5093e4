"""Tools that run in the user's browser.

To the framework each is a tool that needs approval. The browser's result comes with the click that
decides that approval, and the tool's function only hands it over.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from chat_state import Action, Message
from chat_state.contrib._agents.dialect import encodable
from chat_state.contrib._agents.notes import shown_id
from chat_state.contrib._agents.reply import Call
from chat_state.exceptions import InvalidValue

OFFERED = "client_tools"
"""In a web message's data: the tools that its client has, each with the fields of ``Offered``."""
RESULTS = "client_results"
"""In a click's data: ``{"result": ...}`` or ``{"error": ...}``, by the id that the page has."""
_NO_RESULT = "The user's browser gave no result, so it is not known whether this call has run."


class Offered(NamedTuple):
    name: str
    description: str
    parameters: dict[str, Any]


class ClientTools:
    """Those of one run, which ``allowed`` names."""

    def __init__(
        self, event: object, allowed: Collection[str], run_id: str, carried: Mapping[str, Any]
    ) -> None:
        if isinstance(allowed, str) or not isinstance(allowed, Collection):
            raise InvalidValue(f"client_tools takes a list of names, not {allowed!r}.")
        data = event.data if isinstance(event, Message) else carried
        offered = encodable(data.get(OFFERED, ())) if allowed and isinstance(data, dict) else ()
        self.tools = {each["name"]: Offered(**each) for each in offered if each["name"] in allowed}
        self._run_id, self._waiting = run_id, carried.get("client_calls", ())
        answer = event.click.data if isinstance(event, Action) and carried else None
        self._results = encodable(answer.get(RESULTS, {})) if isinstance(answer, dict) else {}

    def keys_among(self, calls: Mapping[str, Call]) -> list[str]:
        """An agent inside a tool may have a tool of the same name, whose key starts otherwise."""
        return [k for k, call in calls.items() if call.name in self.tools and " / " not in k]

    def to_carry(self, calls: Mapping[str, Call]) -> dict[str, Any]:
        """For the approval that asks about these calls."""
        offered = [tool._asdict() for tool in self.tools.values()]
        return {OFFERED: offered, "client_calls": self.keys_among(calls)} if offered else {}

    def outcome(self, call_id: str) -> tuple[Any, str | None]:
        """A call's result, and its error if it has failed."""
        for _tool, number, id_ in (key.split(" ", 2) for key in self._waiting):
            given = self._results.get(shown_id(self._run_id, number, id_))
            if id_ == call_id and given:
                return given.get("result"), given.get("error")
        return None, _NO_RESULT
