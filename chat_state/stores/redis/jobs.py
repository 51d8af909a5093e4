from chat_state.stores.redis.client import OnClient, pairs, raw
from chat_state.stores.storage import JobStorage


class Jobs(OnClient, JobStorage):
    def mark(self, job: str) -> None:
        self._client.run("mark_job", raw(job))

    def last_runs(self) -> dict[str, float]:
        runs = pairs(self._client.send("HGETALL", f"{self._prefix}jobs"))
        return {job: float(ran_at) for job, ran_at in runs.items()}
