"""Asks people to approve an agent's tool calls, and applies their decisions.

A run that needs approval is not suspended. Its steps go into the approval, and the click's turn
replays them, so the tool gets the very call that was shown.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from django.utils.translation import gettext as _
from pydantic_core import to_jsonable_python

from chat_state import Action, Thread
from chat_state.contrib.agents.dialect import DENIED, clip, encodable
from chat_state.contrib.agents.reply import Call, printable_json, shown_id
from chat_state.process.waiting import run_on_loop
from chat_state.runtime.effects.entries import is_removed
from chat_state.runtime.engine.dependents import payload_of
from chat_state.runtime.events.click import ClickPayload
from chat_state.stores.records import StoredAction, Turn

ANSWERS = "answers"
"""The key in a click's data for each call's "approved" and "reason", or "result" or "error"."""
IN_BROWSER = "client_calls"
"""The key in an approval's data that lists the calls that the browser is to run, by their keys."""
_REASON_LENGTH = 2000
_CHANGED = f"{DENIED} A default of its tool has changed since a person was asked."
UNKNOWN = (
    "This call was cut short, and its outcome is unknown: it may or may not have taken effect. "
    "Find out before you make it again."
)
_WAITING = (
    "This call waits for a person's approval, and has not run yet. "
    "If you make another call that needs approval, that withdraws this request."
)
_IN_BROWSER = "This call waits for the user's browser, which has given no result yet."
_APPROVED = "This call has been approved, and is about to run. Do not make it again."
_HELD_UP = (
    "This call has been approved, but an error has held it up, and it has no result. "
    "The site may yet run it, so do not make it again."
)
_UNFINISHED = (
    "This call has no result, and may or may not have taken effect. "
    "The site may yet finish it, so do not make it again."
)
_WITHDRAWN = "This call did not run: its request for approval was withdrawn, or has expired."
_PLAIN = re.compile(r"[\w@#.+-]+( [\w@#.+-]+)*")


class NeedsApproval(Exception):
    """Ends a run to ask for approval. ``calls`` has the undecided calls, by their keys."""

    def __init__(self, calls: Mapping[str, Call]) -> None:
        super().__init__()
        self.calls = calls


class Approvals:
    """What people have decided about one run's calls."""

    def __init__(self, thread: Thread, event: object, name: str) -> None:
        self._thread, self._name = thread, name
        self.carried: dict[str, Any] = {}
        """The data that the run's previous turn put into the approval that this turn decides."""
        self.answers: Mapping[str, Any] = {}
        """The page's answer for each call, by the id that the page has for the call."""
        self.is_approved = False
        if isinstance(event, Action) and event.name == name and isinstance(event.data, dict):
            self.carried, self.is_approved = event.data, event.choice == "approve"
            said = event.click.data
            self.answers = encodable(said.get(ANSWERS, {})) if isinstance(said, dict) else {}
        asked = {key: self._decision(key) for key in self.carried.get("asked", ())}
        self.decisions: dict[str, bool | str] = self.carried.get("decisions", {}) | asked
        """By call key: True if the call may run, else False or the refusal to tell the model."""
        self.not_run = {key for key, decision in asked.items() if decision is True}
        """The keys of the calls that were just approved, until their tools have taken them."""
        self._schemas: dict[tuple[str, str], Any] = {}

    def answer_to(self, key: str) -> Mapping[str, Any]:
        """Return the page's answer for a call, which is empty if it gave none.

        A call made by an agent inside a tool gets the answer to that tool's call.
        """
        _, number, call_id = key.partition(" / ")[0].split(" ", 2)
        answer: Mapping[str, Any] = self.answers.get(
            shown_id(self.carried.get("run", ""), number, call_id), {}
        )
        return answer

    def _decision(self, key: str) -> bool | str:
        if key in self.carried.get(IN_BROWSER, ()):  # Nobody approves these.
            return True
        answer = self.answer_to(key)
        # A call that the page could not show is approved only if all that it showed are.
        # If it is denied, it gets the first reason that was given.
        are_all_approved = all(each.get("approved", True) for each in self.answers.values())
        if self.is_approved and answer.get("approved", are_all_approved):
            return True
        reasons = (each.get("reason") for each in ([answer] if answer else self.answers.values()))
        reason = next(filter(None, reasons), None)
        return f"{DENIED} The reason given: {clip(reason, _REASON_LENGTH)}" if reason else False

    def offer(self, schemas: Mapping[str, Any], within: str = "") -> None:
        """Note the JSON schema of each tool. An approved call is refused if a default has changed.

        ``within`` is the key of the call whose agent has these tools, if any.
        """
        self._schemas |= {(within, name): schema for name, schema in schemas.items()}
        for key, (name, approved) in self.carried.get("defaults", {}).items():
            if key in self.not_run and key.rpartition(" / ")[0] == within and name in schemas:
                now = _defaults(schemas[name], ())
                if any(now.get(path, value) != value for path, value in approved.items()):
                    self.decisions[key] = _CHANGED

    def refusal(self, key: str) -> str | None:
        """What to tell the model instead of a result, if this call must not run."""
        decision = self.decisions.get(key, True)
        return None if decision is True else decision or DENIED

    @property
    def are_waiting(self) -> bool:
        """Whether an approved call has yet to reach its tool."""
        return any(self.decisions[key] is True for key in self.not_run)

    def taken(self, key: str) -> None:
        """Note that an approved call has reached its tool."""
        self.not_run.discard(key)

    def warning(self) -> str:
        """Return a warning for the user about approved calls that did not run, or "".

        On a web page the warning only names the tools, since someone else may have been asked.
        """
        shown, context = self.carried.get("shown", {}), self._thread.effects.context
        if context.setup.shows_transcript(context.conversation.key):
            shown = _tool_names(shown)
        calls = " and ".join(shown.get(key, _("the call")) for key in sorted(self.not_run))
        return calls and _("Approved, but not run, as its tool no longer takes it: %s") % calls

    async def ask(
        self,
        calls: Mapping[str, Call],
        carry: Mapping[str, Any],
        terms: Mapping[str, Any],
        *,
        replaces: bool,
    ) -> tuple[dict[str, str], str]:
        """Create the approval for these calls, and return its tokens and its id.

        With ``replaces``, the user's earlier open approvals of the same name expire.
        """
        shown = {key: str(call) for key, call in calls.items()}
        data = {**carry, "decisions": self.decisions, "asked": list(calls), "shown": shown}
        data["defaults"] = {
            key: [name, _defaults(self._schemas.get((key.rpartition(" / ")[0], name), {}), given)]
            for key, (name, given) in calls.items()
        }
        thread, effects = self._thread, self._thread.effects
        tokens = await thread.aapproval(self._name, data, choices=["approve", "deny"], **terms)
        if replaces:
            await run_on_loop(effects.replacements.keep_newest, self._name)
        return tokens, effects.actions.id_of(tokens["approve"])


def _defaults(schema: Mapping[str, Any], given: object) -> dict[str, Any]:
    """Return a tool schema's defaults, by path.

    They cover the parameters that are not ``given``, and all fields of nested objects.
    """
    own = schema.get("properties", {}).items()
    found = {name: each for name, each in own if not (isinstance(given, dict) and name in given)}
    for title, nested in schema.get("$defs", {}).items():
        found |= {f"{title}.{name}": each for name, each in nested.get("properties", {}).items()}
    defaults = {path: each.get("default") for path, each in found.items() if isinstance(each, dict)}
    as_json: dict[str, Any] = to_jsonable_python(defaults, fallback=str, inf_nan_mode="strings")
    return as_json


def question(calls: list[Call]) -> str:
    """Return the default question that asks a person to approve these calls."""
    return _("May I go ahead with %s?") % _(" and ").join(map(_in_words, calls))


def question_without_arguments(tools: Sequence[str]) -> str:
    """Return the question with only the tools' names, for someone who is not asked to approve."""
    return question([Call(name, {}) for name in tools]) if tools else _("May I go ahead?")


def _in_words(call: Call) -> str:
    """Describe a call, as in "issue refund (order id: 42)".

    A value that could be misread is in quotes.
    """
    if isinstance(call.arguments, dict):
        pairs = call.arguments.items()
        details = ", ".join(f"{_plain(k).replace('_', ' ')}: {_plain(each)}" for k, each in pairs)
    else:
        details = _plain(call.arguments)
    name = _plain(call.name).replace("_", " ")
    return f"{name} ({details})" if details else name


def _plain(value: object) -> str:
    is_plain = isinstance(value, str) and _PLAIN.fullmatch(value) and value.isprintable()
    return str(value) if is_plain else printable_json(value)


def calls_asked_about(data: Any) -> list[str]:
    """Return the calls in an approval's data, with their arguments. Only an agent's has any."""
    shown = data.get("shown") if isinstance(data, dict) and "run" in data else None
    return [*map(str, shown.values())] if isinstance(shown, dict) else []


def tools_asked_about(data: Any) -> tuple[str, ...]:
    """The names of the tools in an approval's data. There are none unless an agent made it."""
    shown = data.get("shown") if isinstance(data, dict) else None
    if not isinstance(shown, dict):
        return ()
    return tuple(n for k, n in _tool_names(shown).items() if k not in data.get(IN_BROWSER, ()))


def _tool_names(shown: Mapping[str, Any]) -> dict[str, str]:
    return {key: str(call).partition("(")[0] for key, call in shown.items()}


def pending_call_status(thread: Thread, action_id: str, *, is_for_browser: bool) -> str:
    """Return what to tell the model about calls whose approval's turn has not run. It blocks."""
    action, store = thread.effects.actions.load(action_id), thread.effects.context.setup.store
    if action is None or action.expires_at <= thread.effects.log.read(store.now):
        return _WITHDRAWN
    if action.decided_at is None:
        return _IN_BROWSER if is_for_browser else _WAITING
    if action.choice != "approve":
        return DENIED
    if turn := thread.effects.log.read(lambda: _turn_of_decision(thread, action)):
        return _HELD_UP if turn.status == "failed" else _APPROVED
    return UNKNOWN  # That turn was discarded, cannot go on, or has ended since this one started.


def started_call_status(thread: Thread, turn_id: str) -> str:
    """Return what to tell the model about calls that an approval's turn has left open. It blocks.

    As long as that turn is stored, a retry of it would make them again.
    """
    turns = thread.effects.context.setup.turns
    clicks = thread.effects.log.read(lambda: [payload_of(turns, t) for t in turns.find([turn_id])])
    can_go_on = any(isinstance(each, ClickPayload) and not is_removed(each.data) for each in clicks)
    return _UNFINISHED if can_go_on else UNKNOWN


def _turn_of_decision(thread: Thread, action: StoredAction) -> Turn | None:
    setup = thread.effects.context.setup
    prefix = setup.store.key_prefix
    for turn in setup.turns.all_in(action.conversation):
        click = turn.kind == ClickPayload.kind and payload_of(setup.turns, turn)
        if isinstance(click, ClickPayload) and click.id_of_action(prefix) == action.id:
            return None if is_removed(click.data) else turn
    return None
