"""The files of web chats. One is kept while a turn or an entry names it.

Its record is written before its bytes and deleted after them, so a sweep finds what a crash left.
"""

import secrets
from collections.abc import Iterable, Iterator
from typing import IO

from chat_state.stores.arguments import MAX_COUNT
from chat_state.stores.backend import NOW, PAGE, Backend, Delete, FromNow, Get, Patch, Put, Range
from chat_state.stores.chat import file_bytes
from chat_state.stores.chat.transcripts import is_live
from chat_state.stores.codec import Unreadable
from chat_state.stores.ids import is_digest
from chat_state.stores.kinds import ENTRY, FILE, TURN
from chat_state.stores.records import Conversation, StoredFile
from chat_state.stores.schema import Condition, Where

UNSENT_TTL = 24 * 3600.0
MOST_UNSENT = 40
"""For each actor. A further upload deletes the oldest."""
# For a file whose message is being dispatched, or was refused and may be sent again.
_SENDING_TTL = 600.0
_IS_SAVED: Condition = ("status", "=", "saved")


class FileStorage:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def add(
        self, where: Conversation, actor: str, name: str, media_type: str, content: IO[bytes]
    ) -> StoredFile | None:
        """Store a file that no message has yet. None if it was erased meanwhile."""
        size, actor_ref = content.seek(0, 2), where.in_scope.actor_ref(actor)
        content.seek(0)
        self.drop_unneeded(self.unsent(actor_ref)[MOST_UNSENT - 1 :], also_new=True)
        file = StoredFile(where, secrets.token_hex(20), actor_ref, name, media_type, size)
        times = {"created_at": 0.0, "kept_until": UNSENT_TTL}
        self._backend.apply(Put(FILE, FILE.row(file := file_bytes.placed(file)), times))
        file = file_bytes.save(self._backend, file, content)
        saved = FILE.to_stored(file.id, {"path": file.path, "status": "saved"})
        patch = Patch(FILE, [file.id], saved, where=(("status", "=", "saving"),))
        if self._backend.apply(patch)[0]:
            return file._replace(status="saved")
        file_bytes.delete(self._backend, file)
        return None

    def get(self, where: Conversation, id_: str) -> StoredFile | None:
        """None unless it is whole, and in this conversation."""
        found = self._backend.get(FILE, [id_]) if is_digest(id_) else []
        return next(
            (f for f in found if (f.conversation.id, f.status) == (where.id, "saved")), None
        )

    def read(self, file: StoredFile) -> IO[bytes]:
        return file_bytes.read(self._backend, file)

    def of_conversation(self, where: Conversation) -> Iterator[StoredFile]:
        return self._backend.records(FILE["conversation"], where.id)

    def of_actor(self, actor_ref: str) -> Iterator[StoredFile]:
        return self._backend.records(FILE["actor"], actor_ref)

    def unsent(self, actor_ref: str) -> list[StoredFile]:
        """The newest first."""
        query = Range(FILE["actor"], (actor_ref,), FILE.fields, PAGE, FromNow(-UNSENT_TTL))
        found = self._backend.find(query._replace(where=(("turn_id", "=", ""),), descending=True))
        return [*map(FILE.load, found)]

    # Its message

    def attach(self, file: StoredFile, turn_id: str, message_ref: str) -> bool:
        """Call this before its message is dispatched. False if it has changed since it was read."""
        row = {"turn_id": turn_id, "message_ref": message_ref}
        as_read: Where = _IS_SAVED, ("turn_id", "in", (file.turn_id, turn_id))
        patch = Patch(FILE, [file.id], row, {"kept_until": _SENDING_TTL}, where=as_read)
        return bool(self._backend.apply(patch)[0])

    def mark_sent(self, ids: list[str], turn_id: str) -> None:
        """Their message is stored, so from now on nothing else keeps them."""
        where: Where = (("turn_id", "=", turn_id),)
        self._backend.apply(Patch(FILE, ids, times={"kept_until": 0.0}, where=where))

    def is_needed(self, file: StoredFile, max_age: float | None = None, *, if_new: bool) -> bool:
        """Whether its message names it, or, with ``if_new``, may be about to."""
        turn = Get(TURN, [file.turn_id] if file.turn_id else [], ("payload",))
        entries = Range(ENTRY["message"], (file.message_ref or file.id,), ENTRY.fields, MAX_COUNT)
        now, [turns, rows] = self._backend.read([turn, entries])
        contents = [TURN.content_of(file.turn_id, "payload", row[0]) for row in turns]
        contents += (e.data for e in map(ENTRY.load, rows) if is_live(e, now, max_age))
        is_named = any(isinstance(each, Unreadable) or file.id in each for each in contents)
        return is_named or (if_new and file.kept_until > now)

    # Deletion

    def drop_unneeded(self, files: Iterable[StoredFile], *, also_new: bool = False) -> int:
        """Delete and count those that have no message. A file that is sent meanwhile stays."""
        dropped = 0
        for file in files:
            if file.status == "deleting" or not self.is_needed(file, if_new=not also_new):
                as_read: Where = (("kept_until", "=", file.kept_until),)
                dropped += self._delete(file, as_read)
        return dropped

    def tidy(self, where: Conversation) -> None:
        """Call this when messages have left a conversation."""
        self.drop_unneeded(self.of_conversation(where))

    def erase(self, where: Conversation) -> int:
        return sum(self._delete(file) for file in self.of_conversation(where))

    def sweep(self) -> Iterator[None]:
        """It yields after each page."""
        for page in self._backend.pages(Range(FILE["due"], (), FILE.fields, PAGE, stop=NOW)):
            self.drop_unneeded(map(FILE.load, page))
            yield

    def _delete(self, file: StoredFile, where: Where = ()) -> int:
        mark = Patch(FILE, [file.id], {"status": "deleting"}, {"kept_until": 0.0}, where=where)
        if not self._backend.apply(mark)[0]:
            return 0
        file_bytes.delete(self._backend, file)
        return self._backend.apply(Delete(FILE, [file.id]))[0]
