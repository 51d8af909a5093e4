"""``Storage``: the object through which a channel reaches one store's records."""

from collections.abc import Callable, Iterator
from itertools import chain

from chat_state.stores.backend import Backend
from chat_state.stores.chat.actions import ActionStorage
from chat_state.stores.chat.chats import ChatStorage
from chat_state.stores.chat.files import FileStorage
from chat_state.stores.chat.jobs import JobStorage
from chat_state.stores.chat.owners import OwnerStorage
from chat_state.stores.chat.slots import SlotStorage
from chat_state.stores.chat.threads import ThreadStorage
from chat_state.stores.chat.transcripts import TranscriptStorage
from chat_state.stores.chat.turns import TurnStorage
from chat_state.stores.chat.usage import UsageStorage
from chat_state.stores.records import Scope
from chat_state.stores.sequences import SequenceStorage
from chat_state.stores.upgrade.conversion import Conversion


class Storage:
    """The rules for each kind of record, on one backend."""

    def __init__(
        self,
        key_prefix: str,
        backend: Backend,
        sequences: SequenceStorage,
        move_old_records: Callable[[Scope | None], Iterator[None]] = lambda scope: iter(()),
    ) -> None:
        """``move_old_records`` is the ``Move`` for ``Conversion``.

        Databases use migrations instead.
        """
        self.backend, self.sequences = backend, sequences
        self.turns, self.threads = TurnStorage(backend), ThreadStorage(backend)
        self.actions, self.transcripts = ActionStorage(backend), TranscriptStorage(backend)
        self.owners, self.jobs = OwnerStorage(backend), JobStorage(backend, key_prefix)
        self.slots, self.chats = SlotStorage(backend), ChatStorage(backend)
        self.files, self.usage = FileStorage(backend), UsageStorage(backend)
        self.conversion = Conversion(backend, self.jobs, move_old_records)

    def sweep_after_entries(self) -> Iterator[int]:
        """Delete the chats and files that no entry needs.

        They are not counted, so this yields 0 for each batch.
        """
        return (0 for _ in chain(self.chats.sweep(), self.files.sweep()))
