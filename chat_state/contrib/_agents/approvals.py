"""A run that needs approval is not suspended. Its steps go into the approval, and the click's turn
replays them, so the tool gets the very call that was shown.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from django.utils.translation import gettext as _

from chat_state import Action, Thread
from chat_state.contrib._agents.reply import Call, printable_json
from chat_state.process.waiting import run_on_loop

DENIED = "This call was not approved, so it did not run."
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
_WITHDRAWN = "This call did not run: its request for approval was withdrawn, or has expired."
_PLAIN = re.compile(r"[\w@#.+-]+( [\w@#.+-]+)*")


class NeedsApproval(Exception):
    """Ends a run. It has the calls by their keys."""

    def __init__(self, calls: Mapping[str, Call]) -> None:
        super().__init__()
        self.calls = calls


class Approvals:
    """What people have decided about one run's calls."""

    def __init__(self, thread: Thread, event: object, name: str) -> None:
        self._thread, self._name = thread, name
        self.carried: dict[str, Any] = {}
        """What the run's last turn has left, if this turn decides its approval."""
        self.is_approved = False
        if isinstance(event, Action) and event.name == name and isinstance(event.data, dict):
            self.carried, self.is_approved = event.data, event.choice == "approve"
        asked = dict.fromkeys(self.carried.get("asked", ()), self.is_approved)
        asked |= dict.fromkeys(self.carried.get("client_calls", ()), True)  # Nobody approves these.
        self.decisions: dict[str, bool] = self.carried.get("decisions", {}) | asked
        self.not_run = set(asked) if self.is_approved else set()
        """The keys of the calls that were just approved, until their tools have taken them."""

    def warning(self) -> str:
        """For the user, if what was approved was not done.

        On a web page it only names the tools, since someone else may have been asked.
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
        """Make the approval, and give its tokens and its id. One that ``replaces`` ends others."""
        shown = {key: str(call) for key, call in calls.items()}
        data = {**carry, "decisions": self.decisions, "asked": list(calls), "shown": shown}
        thread, effects = self._thread, self._thread.effects
        tokens = await thread.aapproval(self._name, data, choices=["approve", "deny"], **terms)
        if replaces:
            await run_on_loop(effects.replacements.keep_newest, self._name)
        return tokens, effects.actions.id_of(tokens["approve"])


def question(calls: list[Call]) -> str:
    return _("May I go ahead with %s?") % _(" and ").join(map(_in_words, calls))


def question_without_arguments(tools: Sequence[str]) -> str:
    """For someone who is not asked."""
    return question([Call(name, {}) for name in tools]) if tools else _("May I go ahead?")


def _in_words(call: Call) -> str:
    """Such as "issue refund (order id: 42)". A value that could be misread is in quotes."""
    if isinstance(call.arguments, dict):
        names = {key: _plain(key).replace("_", " ") for key in call.arguments}
        details = ", ".join(f"{names[key]}: {_plain(each)}" for key, each in call.arguments.items())
    else:
        details = _plain(call.arguments)
    name = _plain(call.name).replace("_", " ")
    return f"{name} ({details})" if details else name


def _plain(value: object) -> str:
    is_plain = isinstance(value, str) and _PLAIN.fullmatch(value) and value.isprintable()
    return str(value) if is_plain else printable_json(value)


def tools_asked_about(data: Any) -> tuple[str, ...]:
    """The names of the tools in an approval's data. There are none unless an agent made it."""
    shown = data.get("shown") if isinstance(data, dict) else None
    if not isinstance(shown, dict):
        return ()
    return tuple(n for k, n in _tool_names(shown).items() if k not in data.get("client_calls", ()))


def _tool_names(shown: Mapping[str, Any]) -> dict[str, str]:
    return {key: str(call).partition("(")[0] for key, call in shown.items()}


def standing_of(thread: Thread, action_id: str, *, is_for_browser: bool) -> str:
    """What to tell the model of calls whose approval's turn has not run. It blocks."""
    action, store = thread.effects.actions.load(action_id), thread.effects.context.setup.store
    if action is None or action.expires_at <= thread.effects.log.read(store.now):
        return _WITHDRAWN
    if action.decided_at is None:
        return _IN_BROWSER if is_for_browser else _WAITING
    return _APPROVED if action.choice == "approve" else DENIED
