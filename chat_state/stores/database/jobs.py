from chat_state.models import JobRun
from chat_state.stores.database.clock import Now
from chat_state.stores.database.database import Table, autocommit
from chat_state.stores.database.queries import insert
from chat_state.stores.storage import JobStorage


class Jobs(Table, JobStorage):
    @autocommit
    def mark(self, using: str, job: str) -> None:
        row = JobRun(id=self.id_of(job), prefix=self.prefix, job=job, ran_at=Now())
        insert(using, row, replace=("ran_at",))

    @autocommit
    def last_runs(self, using: str) -> dict[str, float]:
        runs = JobRun.objects.using(using).filter(prefix=self.prefix)
        return {run.job: run.ran_at.timestamp() for run in runs if run.id == self.id_of(run.job)}
