"""Tools that run in the user's browser.

To the framework each is a tool that needs approval. The browser's result comes with the click that
decides that approval, and the tool's function only hands it over.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from chat_state import Message
from chat_state.contrib.agents.approvals import IN_BROWSER, Approvals
from chat_state.contrib.agents.dialect import encodable
from chat_state.contrib.agents.reply import Call
from chat_state.exceptions import InvalidValue

OFFERED = "client_tools"
"""The key in a web message's data for its client's tools, each with the fields of ``Offered``."""
_NO_RESULT = "The user's browser gave no result, so it is not known whether this call has run."


class Offered(NamedTuple):
    """The definition of a tool that a web client offers to run."""

    name: str
    description: str
    parameters: dict[str, Any]


class ClientTools:
    """The browser's tools that one run may call: those that are both offered and ``allowed``."""

    def __init__(self, event: object, allowed: Collection[str], approvals: Approvals) -> None:
        if isinstance(allowed, str) or not isinstance(allowed, Collection):
            raise InvalidValue(f"client_tools takes a list of names, not {allowed!r}.")
        data = event.data if isinstance(event, Message) else approvals.carried
        offered = encodable(data.get(OFFERED, ())) if allowed and isinstance(data, dict) else ()
        self.tools = {each["name"]: Offered(**each) for each in offered if each["name"] in allowed}
        self.allowed, self._approvals = allowed, approvals

    def keys_among(self, calls: Mapping[str, Call]) -> list[str]:
        """Return the keys of the calls that the browser is to run.

        An agent inside a tool may have a tool of the same name. Its calls are left out, by the
        prefix of their keys.
        """
        return [k for k, call in calls.items() if call.name in self.tools and " / " not in k]

    def to_carry(self, calls: Mapping[str, Call]) -> dict[str, Any]:
        """Return the data on browser tools to store in the approval that asks about these calls."""
        offered = [tool._asdict() for tool in self.tools.values()]
        return {OFFERED: offered, IN_BROWSER: self.keys_among(calls)} if offered else {}

    def outcome(self, call_id: str) -> tuple[Any, str | None]:
        """Return the browser's result for a call, and its error if the call has failed."""
        for key in self._approvals.carried.get(IN_BROWSER, ()):
            if key.endswith(f" {call_id}") and (given := self._approvals.answer_to(key)):
                return given.get("result"), given.get("error")
        return None, _NO_RESULT
