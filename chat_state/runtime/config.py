"""A channel's options. They are checked where they are written, so at start-up."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Generic, Literal, cast, get_args

from typing_extensions import TypeVar

from chat_state.exceptions import InvalidValue
from chat_state.runtime.events.handlers import check_callable
from chat_state.runtime.policy.budget import Budget
from chat_state.runtime.policy.modes import MODES
from chat_state.runtime.policy.rules import OnOverlap, Rules
from chat_state.runtime.retry import Retry
from chat_state.stores import StateStore
from chat_state.stores.arguments import (
    Duration,
    check_count,
    optional_count,
    optional_seconds,
    options_of,
    seconds,
)
from chat_state.stores.state_type import StateType

StateT = TypeVar("StateT", default=Any)
Concurrency = Literal["parallel", "serial", "interrupt", "drop"]


class _NotGiven(str):
    __slots__ = ()


@dataclass(frozen=True)
class TranscriptsConfig:
    """Turns transcripts on. By default every entry is kept for good."""

    retention: Duration | None = None
    max_per_user: int | None = None

    def __post_init__(self) -> None:
        with options_of("TranscriptsConfig"):
            optional_seconds(self.retention, "retention")
            optional_count(self.max_per_user, "max_per_user")


@dataclass(frozen=True, kw_only=True)
class StoreConfig(Generic[StateT]):
    """Where a channel keeps its data, how its turns overlap, and how long things last."""

    adapter: str | StateStore = "default"
    state: type[StateT] | None = None
    transcripts: TranscriptsConfig | None = None
    action_retention: Duration = timedelta(days=7)
    concurrency: Concurrency = cast(Concurrency, _NotGiven("parallel"))  # noqa: RUF009
    on_lock_conflict: Literal["drop", "force"] | OnOverlap | None = None
    lock_ttl: Duration = 60
    dedup_ttl: Duration = 300
    turn_timeout: Duration = timedelta(minutes=15)
    max_pending: int = 1000
    failed_retention: Duration | None = None
    retry: Retry | None = None
    debounce: Duration | None = None
    state_retention: Duration | None = None
    max_running_per_tenant: int | None = None
    budgets: Sequence[Budget] = ()
    usage_retention: Duration | None = None
    rules: Rules = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        with options_of("StoreConfig"):
            if not isinstance(self.adapter, str | StateStore):
                raise InvalidValue("adapter must be a CHAT_STATE alias or a StateStore instance.")
            if not isinstance(self.transcripts, TranscriptsConfig | None):
                raise InvalidValue("transcripts must be a TranscriptsConfig or None.")
            if not isinstance(self.retry, Retry | None):
                raise InvalidValue("retry must be a Retry. Retry(attempts=1) turns retries off.")
            is_list = isinstance(self.budgets, list | tuple)
            if not (is_list and all(isinstance(each, Budget) for each in self.budgets)):
                raise InvalidValue("budgets must be a list, such as [Budget(per='user', cost=2)].")
            transcripts = self.transcripts or TranscriptsConfig()
            mode, on_overlap = self._mode()
            vars(self)["rules"] = Rules(
                MODES[mode],
                on_overlap,
                state=StateType(self.state),
                lock_ttl=seconds(self.lock_ttl, "lock_ttl"),
                dedup_ttl=seconds(self.dedup_ttl, "dedup_ttl"),
                turn_timeout=seconds(self.turn_timeout, "turn_timeout"),
                max_pending=check_count(self.max_pending, "max_pending"),
                failed_retention=optional_seconds(self.failed_retention, "failed_retention"),
                action_retention=seconds(self.action_retention, "action_retention"),
                keeps_transcripts=self.transcripts is not None,
                retention=optional_seconds(transcripts.retention),
                max_per_user=optional_count(transcripts.max_per_user, "max_per_user"),
                retry=self.retry,
                debounce=optional_seconds(self.debounce, "debounce"),
                state_retention=optional_seconds(self.state_retention, "state_retention"),
                max_running_per_tenant=optional_count(
                    self.max_running_per_tenant, "max_running_per_tenant"
                ),
                budgets=tuple(self.budgets),
                usage_retention=optional_seconds(self.usage_retention, "usage_retention"),
            )
            if self.debounce and not self.rules.mode.has_bursts:
                raise InvalidValue("debounce needs concurrency='serial' or 'interrupt'.")

    def _mode(self) -> tuple[Concurrency, OnOverlap | None]:
        mode, conflict = self.concurrency, self.on_lock_conflict
        if mode not in get_args(Concurrency):
            raise InvalidValue(
                f"concurrency must be 'parallel', 'serial', 'interrupt' or 'drop', not {mode!r}."
            )
        if callable(conflict):
            check_callable(conflict, "on_lock_conflict", "conversation", "message")
        elif conflict not in (None, "drop", "force"):
            raise InvalidValue(
                f"on_lock_conflict must be 'drop', 'force' or a callable, not {conflict!r}."
            )
        if conflict is None or not isinstance(mode, _NotGiven):
            return mode, None
        if callable(conflict):
            return "drop", conflict
        meant: Concurrency = "drop" if conflict == "drop" else "parallel"
        message = f"on_lock_conflict={conflict!r} is deprecated: write concurrency={meant!r}."
        warnings.warn(message, DeprecationWarning, stacklevel=4)
        return meant, None
