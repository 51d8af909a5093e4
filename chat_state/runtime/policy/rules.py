"""A channel's options, as the engine reads them."""

from collections.abc import Awaitable, Callable
from typing import Literal, NamedTuple

from chat_state.runtime.events.message import Message
from chat_state.runtime.policy.budget import Budget
from chat_state.runtime.policy.modes import Serial
from chat_state.runtime.retry import Retry
from chat_state.stores.state_type import StateType

Overlap = Literal["drop", "force", "queue"]
OnOverlap = Callable[[str, Message], Overlap | Awaitable[Overlap]]


class Rules(NamedTuple):
    """A ``StoreConfig`` with each option in one normal form, and its durations in seconds."""

    mode: Serial
    on_overlap: OnOverlap | None
    state: StateType
    lock_ttl: float
    dedup_ttl: float
    turn_timeout: float
    max_pending: int
    failed_retention: float | None
    action_retention: float
    keeps_transcripts: bool
    retention: float | None
    max_per_user: int | None
    retry: Retry | None
    debounce: float | None
    state_retention: float | None
    max_running_per_tenant: int | None
    budgets: tuple[Budget, ...]
    usage_retention: float | None
