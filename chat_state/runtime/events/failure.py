"""The turn that reports another's failure to ``on_failure``."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any, Self

from django.utils.translation import gettext

from chat_state.runtime.events.kinds import KINDS, AnyEvent
from chat_state.runtime.events.payload import Payload, Speaker
from chat_state.stores.codec import readable
from chat_state.stores.records import Turn


@dataclass(frozen=True)
class FailedTurn:
    """A turn that has ended as failed, and waits for ``retry`` or ``discard``."""

    turn_id: str
    conversation: str
    event: AnyEvent
    user_id: str | None
    attempt: int
    error: str
    """The traceback."""
    failed_at: datetime


@dataclass(kw_only=True)
class FailurePayload(Payload):
    """The payload of an ``on_failure`` turn: the failed turn's payload, and how that failed."""

    kind = marker = "failure"
    can_be_cancelled = True

    cause: Payload
    failure: dict[str, Any]

    @classmethod
    def about(cls, failed: Turn, cause: Payload) -> Self:
        failure = {
            "turn_id": failed.public_id,
            "conversation": failed.conversation.key,
            "attempt": failed.attempt,
            "error": readable(failed.error),
            "failed_at": failed.failed_at,
        }
        return cls._around(cause.cause if isinstance(cause, cls) else cause, failure)

    @classmethod
    def _around(cls, cause: Payload, failure: dict[str, Any]) -> Self:
        shared = {"event": cause.event, "user_id": cause.user_id, "trace": cause.trace}
        return cls(cause=cause, failure=failure, **shared)

    @classmethod
    def read(cls, stored: dict[str, Any]) -> Self:
        [kind, *_] = (kind for kind in KINDS if kind.marker in stored)
        (cause := kind.read(stored)).inherited_context = stored.get("context")
        return cls._around(cause, stored["failure"])

    def fields(self) -> dict[str, Any]:
        return self.cause.fields() | {"failure": self.failure}

    @property
    def handler_names(self) -> tuple[str, ...]:
        return ("on_failure",)

    @property
    def subject(self) -> FailedTurn:
        return FailedTurn(
            turn_id=self.failure["turn_id"],
            conversation=self.failure.get("conversation", self.event.conversation),
            event=self.event,
            user_id=self.user_id,
            attempt=self.failure["attempt"],
            error=self.failure["error"],
            failed_at=datetime.fromtimestamp(self.failure["failed_at"], UTC),
        )

    @property
    def speaker(self) -> Speaker:
        return self.cause.speaker

    def describe(self) -> str:
        return gettext("The on_failure handler")

    def with_cause(self, cause: Payload) -> Self:
        return replace(self, cause=cause, event=cause.event)

    def without_actor(self) -> Self:
        return self.with_cause(self.cause.without_actor())


def repacked(payload: Payload, change: Callable[[Payload], Payload | None]) -> str | None:
    """Change a payload, or the failed turn's inside a report, and pack it.

    None if ``change`` gives None.
    """
    if isinstance(payload, FailurePayload):
        cause = change(payload.cause)
        return payload.with_cause(cause).pack() if cause else None
    changed = change(payload)
    return changed.pack() if changed else None
