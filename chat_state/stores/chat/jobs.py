"""When each periodic job last ran."""

from chat_state.stores.backend import Backend, Delete, Get, Put
from chat_state.stores.ids import digest
from chat_state.stores.kinds import JOB

# The length of the column. A job is found by the digest of its whole name.
_SHOWN_LENGTH = 64


class JobStorage:
    def __init__(self, backend: Backend, key_prefix: str) -> None:
        self._backend, self._prefix = backend, key_prefix

    def mark(self, *jobs: str, seconds_ago: float = 0.0) -> None:
        """Note that these jobs ran now, or ``seconds_ago``."""
        rows = ({"id": digest(self._prefix, job), "job": job[:_SHOWN_LENGTH]} for job in jobs)
        self._backend.apply(*(Put(JOB, row, {"ran_at": -seconds_ago}) for row in rows))

    def forget(self, job: str) -> None:
        self._backend.apply(Delete(JOB, [digest(self._prefix, job)]))

    def last_runs(self, *jobs: str, to_write: bool = False) -> dict[str, float]:
        """The time of the last mark of each of these jobs that has one."""
        by_id = {digest(self._prefix, job): job for job in jobs}
        [found] = self._backend.read(
            [Get(JOB, [*by_id], ("id", "ran_at"))], to_write=to_write
        ).found
        return {by_id[row[0]]: row[1] for row in found}
