from chat_state.stores.defaults.journal import Journaled
from chat_state.stores.storage import JobStorage


class Jobs(Journaled, JobStorage):
    def mark(self, job: str) -> None:
        with self._journal.transaction() as tx:
            tx.put(("jobs",), {**(tx.get("jobs") or {}), job: tx.now})

    def last_runs(self) -> dict[str, float]:
        with self._journal.transaction() as tx:
            return dict(tx.get("jobs") or {})
