"""What the modules for agent frameworks share: history, steps and approvals.

A run that needs approval is not suspended. Its steps go into the approval, and the click's turn
replays them, so the tool gets the very call that was shown.
"""

import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

from django.core.exceptions import ImproperlyConfigured
from pydantic_core import to_json

from chat_state import Action, Message, Thread, Timer, TranscriptEntry
from chat_state.process.callers import run_on_loop

T = TypeVar("T")
Event = Message | Action | Timer
BUSY = (429, 503, 529)
"""The statuses whose Retry-After names the pause."""
DENIED = "This call was not approved, so it did not run."
GO_ON = "Go on."
"""The prompt when no person spoke last, as after a click."""


@dataclass(frozen=True)
class Reply:
    """What to post. It is in the transcript already."""

    text: str
    buttons: dict[str, str] = field(default_factory=dict)
    """Tokens for "approve" and "deny", if ``text`` asks for an approval."""
    output: Any = None
    """The agent's own output, once it has finished."""


class NeedsApproval(Exception):
    """Ends a run. It has each call's tool and arguments, by the call's key."""

    def __init__(self, calls: Mapping[str, tuple[str, Any]]) -> None:
        self.calls = calls


async def history(thread: Thread, limit: int) -> list[TranscriptEntry]:
    """The newest entries. In a group, what each person said starts with who."""
    entries = await thread.transcript.alast(limit, everyone=True)
    is_group = len({entry.user_id for entry in entries if entry.role == "user"}) > 1
    return [
        replace(entry, text=f"{entry.actor or entry.user_id}: {entry.text}")
        if is_group and entry.role == "user"
        else entry
        for entry in entries
    ]


def from_first_prompt(messages: list[T], is_prompt: Callable[[T], bool]) -> list[T]:
    """Some APIs refuse a history that starts with the model's own words, as a window may."""
    return messages[next((at for at, each in enumerate(messages) if is_prompt(each)), 0) :]


def stored_by(framework: str, entry: TranscriptEntry) -> Any:
    return entry.data.get(framework) if isinstance(entry.data, dict) else None


class Run:
    """One run of an agent, which may have begun in the turn that asked for an approval."""

    def __init__(self, thread: Thread, event: Event, name: str, framework: str) -> None:
        self._thread, self._event, self._name, self._framework = thread, event, name, framework
        self._requests, self._steps, self._decisions = 0, dict[str, Any](), dict[str, bool]()
        if isinstance(event, Action) and event.name == name:
            decided = dict.fromkeys(event.data["asked"], event.choice == "approve")
            self._steps, self._decisions = (
                {**event.data["steps"]},
                event.data["decisions"] | decided,
            )

    async def history(self, limit: int) -> list[TranscriptEntry]:
        """So many entries, beside those of the turn's own messages."""
        event = self._event
        own = (
            [each for each in (*event.earlier, event) if each.text.strip()]
            if isinstance(event, Message)
            else []
        )
        entries = await history(self._thread, limit + len(own))
        if self._thread.user_id is None:  # Nobody's transcript has them.
            now = datetime.now(UTC)
            entries += [
                TranscriptEntry("user", m.text, m.platform, m.conversation, "", now) for m in own
            ]
        if own and not entries:
            raise ImproperlyConfigured(
                "An agent reads its messages from the transcript. Give the channel "
                "StoreConfig(transcripts=TranscriptsConfig())."
            )
        return entries

    async def model_step(self, request: Callable[[], Awaitable[Any]]) -> Any:
        """The JSON of the next request to the model, which is made once."""
        self._requests += 1
        return await self._step(f"model {self._requests}", request)

    async def tool_step(self, call_id: str, call: Callable[[], Awaitable[Any]]) -> Any:
        """The JSON of a call in the model's last response, which is made once."""
        return await self._step(self._key(call_id), call)

    def is_denied(self, call_id: str) -> bool:
        """It must not run then, even if its tool no longer asks for approval."""
        return self._decisions.get(self._key(call_id)) is False

    def decisions(self, calls: Mapping[str, tuple[str, Any]]) -> dict[str, bool]:
        """Whether each call is approved, by its id. Raises ``NeedsApproval`` if nobody has said."""
        by_key = {self._key(call_id): call for call_id, call in calls.items()}
        if undecided := {key: by_key[key] for key in by_key if key not in self._decisions}:
            raise NeedsApproval(undecided)
        return {call_id: self._decisions[self._key(call_id)] for call_id in calls}

    async def ask(self, needed: NeedsApproval, stored: Any, terms: Mapping[str, Any]) -> Reply:
        """End the run with an approval, which covers all of the calls."""
        # Sorted, since tools end in any order and a rerun must give the same data.
        steps = dict(sorted(self._steps.items()))
        data = {"steps": steps, "decisions": self._decisions, "asked": list(needed.calls)}
        buttons = await self._thread.aapproval(
            self._name, data, choices=["approve", "deny"], **terms
        )
        calls = (f"{tool}({_shown(arguments)})" for tool, arguments in needed.calls.values())
        return await self._record(Reply(f"May I run {' and '.join(calls)}?", buttons), stored)

    async def finish(self, output: Any, stored: Any) -> Reply:
        """End the run. All of it is one entry, so nothing can part a call from its result."""
        text = output if isinstance(output, str) else to_json(output, fallback=str).decode()
        return await self._record(Reply(text, output=output), stored)

    async def _record(self, reply: Reply, stored: Any) -> Reply:
        await self._thread.transcript.aappend(reply.text, data={self._framework: stored})
        return reply

    async def _step(self, key: str, work: Callable[[], Awaitable[Any]]) -> Any:
        if key not in self._steps:
            effects, name = self._thread.effects, f"{self._name}: {key}"
            run = partial(effects.steps.run, name=name, fn=work, is_own=False)
            self._steps[key] = await run_on_loop(effects.context.setup.store, run)
        return self._steps[key]

    def _key(self, call_id: str) -> str:
        return f"tool {self._requests} {call_id}"


def _shown(arguments: Any) -> str:
    """With invisible characters spelt out, so that what is approved is what was seen."""
    text = json.dumps(arguments, ensure_ascii=False)
    return "".join(char if char.isprintable() else json.dumps(char)[1:-1] for char in text)
