"""Lists, queues and a channel's records, on nothing but a store's eleven methods."""

from collections.abc import Iterator, Sequence

from chat_state.stores.defaults.actions import Actions
from chat_state.stores.defaults.conversion import JournalConversion
from chat_state.stores.defaults.jobs import Jobs
from chat_state.stores.defaults.journal import Journal
from chat_state.stores.defaults.rewriting import rewrite
from chat_state.stores.defaults.sequences import Sequences
from chat_state.stores.defaults.threads import Threads
from chat_state.stores.defaults.transcripts import Transcripts
from chat_state.stores.defaults.turns import Turns
from chat_state.stores.primitives import Primitives
from chat_state.stores.records import Scope
from chat_state.stores.storage import Rewrite, Storage


class Defaults:
    def __init__(self, store: Primitives) -> None:
        self.journal = journal = Journal(store)
        lists, actions, transcripts = Sequences(journal), Actions(journal), Transcripts(journal)
        turns, threads, jobs = Turns(journal), Threads(journal), Jobs(journal)
        self.storage = Storage(
            lists, turns, threads, actions, transcripts, jobs, JournalConversion(journal)
        )
        # Finished events and idle heads are values with a TTL, which the store expires by itself.
        self._sweeps = {
            "lists": lists.sweep,
            "actions": actions.sweep,
            "transcripts": transcripts.sweep,
        }

    def sweep(self, kind: str, batch_size: int, dry_run: bool) -> Iterator[int]:
        if kind in self._sweeps:
            yield from self._sweeps[kind](batch_size, dry_run)

    def rewrite(self, scopes: Sequence[Scope], change: Rewrite) -> Iterator[int]:
        return rewrite(self.journal, self.storage.turns, scopes, change)
