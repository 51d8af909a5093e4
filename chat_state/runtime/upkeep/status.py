"""The figures behind the admin's overview and ``chat_state_status``."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from django.utils.translation import gettext

from chat_state.exceptions import MissingKey, StoreUnavailable
from chat_state.runtime.engine import recovery
from chat_state.runtime.engine.dependents import payload_of
from chat_state.runtime.setup import Setup, all_setups
from chat_state.runtime.upkeep import sweeps
from chat_state.runtime.upkeep.stores import stores_with_data
from chat_state.stores import StateStore
from chat_state.stores.records import Turn

# Resuming by cron, every minute, is in good time; so is an hourly sweep that misses one run.
_LATE_AFTER = {recovery.JOB: 300} | dict.fromkeys(sweeps.JOBS, 3 * 3600)
# The most overdue-looking conversations to check. Each takes a read, and one is enough for an
# alarm.
_MOST_CHECKED = 100
_MOST_NAMED = 20


@dataclass
class ChannelStatus:
    channel: str
    store: str
    resumed: bool
    """Whether something has looked for its due turns lately."""
    waiting: int = 0
    oldest_waiting_seconds: float | None = None
    running: int = 0
    failed: int = 0
    stalled_leases: int = 0
    """Turns whose worker is gone."""
    stalled_conversations: int = 0
    """Conversations with a stalled lease, or with a turn that was free for a whole ``lock_ttl``."""
    waiting_for_outage: dict[str, int] = field(default_factory=dict)
    waiting_for_cap: dict[str, int] = field(default_factory=dict)
    """This and ``waiting_for_outage`` count turns by tenant, the largest count first."""
    waiting_for_service: dict[str, int] = field(default_factory=dict)
    """The turns of ``waiting_for_outage``, counted by the service that is unavailable."""


@dataclass
class JobStatus:
    store: str
    job: str
    seconds_ago: float | None
    late: bool


@dataclass
class Status:
    channels: list[ChannelStatus]
    jobs: list[JobStatus]
    outages: list[str]

    @property
    def stalled(self) -> bool:
        """Whether any conversation waits for a worker that is not coming."""
        return any(channel.stalled_conversations for channel in self.channels)

    @property
    def warnings(self) -> list[str]:
        late = {job.job for job in self.jobs if job.late}
        found = list(self.outages)
        usually = gettext(
            "A web process does this from its first request, except with Celery delivery or "
            "CHAT_STATE_AUTO_RESUME = False."
        )
        if self.stalled:
            said = gettext(
                "Some turns are stalled: they or their timers are due, and nobody runs them."
            )
            found.append(said)
        if not_resumed := [each.channel for each in self.channels if not each.resumed]:
            found.append(
                gettext(
                    "Nothing is resuming turns of %(channels)s, so timers do not fire and a crash "
                    "leaves a conversation silent. %(usually)s "
                    "Otherwise run Celery beat, or manage.py resume_turns --watch."
                )
                % {"channels": ", ".join(not_resumed), "usually": usually}
            )
        if late - {recovery.JOB}:
            found.append(
                gettext(
                    "No sweep is running, so expired data stays on disk. "
                    "%(usually)s Otherwise run Celery beat, or schedule manage.py cleanup_expired."
                )
                % {"usually": usually}
            )
        return found


def read_status() -> Status:
    status = Status([], [], [])
    for name, store in stores_with_data().items():
        own = [setup for setup in all_setups() if setup.store is store]
        try:
            status.channels += [_channel_status(setup, name) for setup in own]
            status.jobs += _job_statuses(store, name, own)
        except StoreUnavailable as error:
            status.outages.append(str(error))
    return status


def is_resumed(setup: Setup) -> bool:
    """Whether something has looked for this channel's due turns lately."""
    jobs = _job_statuses(setup.store, "", [setup])
    return not any(job.late for job in jobs if job.job == recovery.JOB)


def _channel_status(setup: Setup, store_name: str) -> ChannelStatus:
    turns, rules, now = setup.turns, setup.rules, setup.store.now()
    census = turns.census(setup.scope, now)
    stalled = set(census.dead)
    for conversation in turns.due([setup.scope], _MOST_CHECKED, within=-rules.lock_ttl):
        free = rules.mode.next_turn(turns.load(conversation))
        if free and now - max(free.queued_at, free.due_at or 0) > rules.lock_ttl:
            stalled.add(conversation.id)
    firsts = turns.first_of_each_wait_queue()
    outages = _Waiting(setup, [turn.wait_queue for turn in firsts if turn.awaits_outage])
    caps = _Waiting(
        setup, [turn.wait_queue for turn in firsts if turn.wait_queue == turn.tenant_ref]
    )
    return ChannelStatus(
        setup.name,
        store_name,
        resumed=is_resumed(setup),
        waiting=census.waiting,
        oldest_waiting_seconds=census.first_queued_at and round(now - census.first_queued_at, 3),
        running=census.running,
        failed=census.failed,
        stalled_leases=len(census.dead),
        stalled_conversations=len(stalled),
        waiting_for_outage=outages.by_tenant(),
        waiting_for_cap=caps.by_tenant(),
        waiting_for_service=outages.by_service(),
    )


class _Waiting:
    """Counts the turns in some wait queues, which it reads once."""

    def __init__(self, setup: Setup, wait_queues: Iterable[str]) -> None:
        self._setup, self._tenants, self._services = setup, Counter[str](), Counter[str]()
        self._examples: dict[str, Turn] = {}
        for wait_queue in wait_queues:
            for turn in _whole_queue(setup, wait_queue):
                self._tenants[turn.tenant_ref] += 1
                self._services[turn.service] += 1
                self._examples.setdefault(turn.tenant_ref, turn)

    def by_tenant(self) -> dict[str, int]:
        return _largest(self._tenants, lambda ref: _tenant_of(self._setup, self._examples[ref]))

    def by_service(self) -> dict[str, int]:
        return _largest(self._services, lambda service: service or gettext("(unnamed)"))


def _largest(counts: Counter[str], name_of: Callable[[str], str]) -> dict[str, int]:
    """The largest counts under their names, and the rest added up as "(others)"."""
    named = Counter[str]()
    for key, count in counts.most_common(_MOST_NAMED):
        named[name_of(key)] += count
    if rest := counts.total() - named.total():
        named[gettext("(others)")] = rest
    return dict(named)


def _whole_queue(setup: Setup, wait_queue: str) -> Iterator[Turn]:
    seen, since = set[str](), 0.0
    while page := [
        t for t in setup.turns.in_wait_queue(wait_queue, 1000, since) if t.id not in seen
    ]:
        if page[0].conversation.scope != setup.scope.id:
            return
        yield from page
        seen.update(turn.id for turn in page)
        since = page[-1].arrival


def _tenant_of(setup: Setup, turn: Turn) -> str:
    payload = None
    with suppress(MissingKey):
        payload = None if turn.tenant else payload_of(setup.turns, turn)
    return turn.tenant or (payload and payload.user_id) or turn.conversation.key


def _job_statuses(store: StateStore, name: str, setups: list[Setup]) -> list[JobStatus]:
    """The status of the store's resume and sweep jobs.

    Resume is reported for whichever of these channels has gone longest without it.
    """
    resume_jobs = [*map(recovery.job_of, setups)]
    runs, now = store.storage.jobs.last_runs(*resume_jobs, *sweeps.JOBS), store.now()

    def status(job: str, marks: list[str]) -> JobStatus:
        if not all(mark in runs for mark in marks):
            return JobStatus(name, job, None, late=True)
        age = round(now - min(runs[mark] for mark in marks), 3)
        return JobStatus(name, job, age, late=age > _LATE_AFTER[job])

    resume = [status(recovery.JOB, resume_jobs)] if setups else []
    return resume + [status(job, [job]) for job in sweeps.JOBS]
