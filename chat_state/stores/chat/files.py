"""The files of web chats. A file is kept while a turn or an entry names it.

Its record is written before its bytes and deleted after them, so a sweep finds what a crash left.
"""

import secrets
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import IO

from chat_state.exceptions import StoreUnavailable
from chat_state.log import logger
from chat_state.stores.arguments import MAX_COUNT
from chat_state.stores.backend import (
    NOW,
    PAGE,
    Applied,
    Backend,
    Delete,
    FromNow,
    Get,
    Has,
    Patch,
    Put,
    Range,
)
from chat_state.stores.chat import file_bytes
from chat_state.stores.chat.transcripts import is_live
from chat_state.stores.codec import Unreadable
from chat_state.stores.ids import is_digest
from chat_state.stores.kinds import ENTRY, FILE, TURN
from chat_state.stores.records import Conversation, StoredFile
from chat_state.stores.schema import Condition, Where

UNSENT_TTL = 24 * 3600.0
MOST_UNSENT = 40
"""How many uploads with no message an actor may have. A further one deletes the oldest."""
# For a file whose message is being dispatched, or was refused and may be sent again.
_SENDING_TTL = 600.0
_BATCH = 20
_IS_SAVING: Where = (("status", "=", "saving"),)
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
        self._try_to_delete(self.unsent(actor_ref)[MOST_UNSENT - 1 :])
        file = StoredFile(where, secrets.token_hex(20), actor_ref, name, media_type, size)
        times = {"created_at": 0.0, "kept_until": UNSENT_TTL}
        self._backend.apply(Put(FILE, FILE.row(file := file_bytes.placed(file)), times))
        file = file_bytes.save(self._backend, file, content)
        saved = FILE.to_stored(file.id, {"path": file.path, "status": "saved"})
        patch = Patch(FILE, [file.id], saved, where=_IS_SAVING)
        if self._backend.apply(patch)[0]:
            return file._replace(status="saved")
        file_bytes.delete(self._backend, file)
        return None

    def get(self, where: Conversation, id_: str) -> StoredFile | None:
        """The file with this id. None unless it is fully saved, and in this conversation."""
        found = self._backend.get(FILE, [id_]) if is_digest(id_) else []
        return next(
            (f for f in found if (f.conversation.id, f.status) == (where.id, "saved")), None
        )

    def read(self, file: StoredFile) -> IO[bytes]:
        try:
            return file_bytes.read(self._backend, file)
        except FileNotFoundError:  # ``encrypt`` may have moved its bytes.
            if (current := self.get(file.conversation, file.id)) and current.path != file.path:
                return file_bytes.read(self._backend, current)
            raise

    def of_conversation(self, where: Conversation) -> Iterator[StoredFile]:
        return self._backend.records(FILE["conversation"], where.id)

    def of_actor(self, actor_ref: str) -> Iterator[StoredFile]:
        return self._backend.records(FILE["actor"], actor_ref)

    def unsent(self, actor_ref: str) -> list[StoredFile]:
        """An actor's uploads that no message has yet, newest first."""
        query = Range(FILE["actor"], (actor_ref,), FILE.fields, PAGE, FromNow(-UNSENT_TTL))
        found = self._backend.find(query._replace(where=(("turn_id", "=", ""),), descending=True))
        return [*map(FILE.load, found)]

    # Its message

    def attach(self, file: StoredFile, turn_id: str, message_ref: str) -> bool:
        """Tie a file to its message, before the dispatch.

        False if the file changed since it was read.
        """
        row = {"turn_id": turn_id, "message_ref": message_ref}
        as_read: Where = _IS_SAVED, ("turn_id", "in", (file.turn_id, turn_id))
        patch = Patch(FILE, [file.id], row, {"kept_until": _SENDING_TTL}, where=as_read)
        return bool(self._backend.apply(patch)[0])

    def mark_sent(self, ids: list[str], turn_id: str) -> None:
        """Note that these files' message is stored, so that only the message keeps them."""
        where: Where = (("turn_id", "=", turn_id),)
        self._backend.apply(Patch(FILE, ids, times={"kept_until": 0.0}, where=where))

    def has_message(self, file: StoredFile) -> bool:
        return not self._without_message([file])[1]

    def is_needed(self, file: StoredFile, max_age: float | None) -> bool:
        """Whether a file's message names it, or may yet come. ``max_age`` is that of entries."""
        return not self._unneeded([file], max_age)

    def _unneeded(self, files: list[StoredFile], max_age: float | None = None) -> list[StoredFile]:
        now, left = self._without_message(files, max_age)
        return [file for file in left if file.kept_until <= now]

    def _without_message(
        self, files: list[StoredFile], max_age: float | None = None
    ) -> tuple[float, list[StoredFile]]:
        """The store's time, and the files that no turn or entry names, from one read.

        The turns are read first, since an entry is written before its turn is deleted.
        """
        turns = Get(TURN, [*{file.turn_id for file in files if file.turn_id}], ("id", "payload"))
        refs = [*{file.message_ref for file in files if file.message_ref}]
        entries = (Range(ENTRY["message"], (ref,), ENTRY.fields, MAX_COUNT) for ref in refs)
        now, [turn_rows, *entry_rows] = self._backend.read([turns, *entries])
        contents = {row[0]: [TURN.content_of(row[0], "payload", row[1])] for row in turn_rows}
        for ref, rows in zip(refs, entry_rows, strict=True):
            contents[ref] = [e.data for e in map(ENTRY.load, rows) if is_live(e, now, max_age)]

        def is_named(file: StoredFile) -> bool:
            own = (*contents.get(file.turn_id, ()), *contents.get(file.message_ref, ()))
            return any(isinstance(each, Unreadable) or file.id in each for each in own)

        return now, [file for file in files if file.status == "deleting" or not is_named(file)]

    # Encryption

    def plain(self, status: str) -> Iterator[StoredFile]:
        """The files with this status that the site's storage has from before the first key."""
        for ids in self._backend.ids(FILE):
            found = self._backend.get(FILE, ids)
            yield from (f for f in found if f.path and not f.secret and f.status == status)

    def encrypt(self, file: StoredFile) -> bool:
        """Save an encrypted copy under a spare record, and swap the two records' bytes.

        The caller then deletes the spare, which is plain and "deleting". A record names each copy
        at all times, so an erasure or a sweep finds what a crash has left. False if the file has
        been deleted or encrypted meanwhile.
        """
        spare = StoredFile(file.conversation, secrets.token_hex(20), file.actor_ref, "", "")
        spare = file_bytes.placed(spare)
        if self.get(file.conversation, file.id) is None:
            return False
        with self.read(file) as content:
            self._backend.apply(Put(FILE, FILE.row(spare), {"kept_until": UNSENT_TTL}))
            spare = file_bytes.save(self._backend, spare, content)
        encrypted = FILE.to_stored(file.id, {"path": spare.path, "secret": spare.secret})
        plain = FILE.to_stored(spare.id, {"path": file.path, "secret": "", "status": "deleting"})
        outcome = self._backend.write(
            [Has(FILE, file.id, (_IS_SAVED, ("secret", "=", ""))), Has(FILE, spare.id, _IS_SAVING)],
            [Patch(FILE, [file.id], encrypted), Patch(FILE, [spare.id], plain)],
        )
        if not isinstance(outcome, Applied):
            file_bytes.delete(self._backend, spare)  # An erasure may have taken its record.
            self.delete(spare)
        return isinstance(outcome, Applied)

    # Deletion

    def tidy(self, where: Conversation) -> None:
        """Delete a conversation's unneeded files. Call this when messages have left it."""
        for some in _in_batches(self.of_conversation(where)):
            self._try_to_delete(self._unneeded(some))

    def sweep(self) -> Iterator[None]:
        """Delete the unneeded files of every conversation, yielding after each batch."""
        pages = self._backend.pages(Range(FILE["due"], (), FILE.fields, PAGE, stop=NOW))
        for some in _in_batches(FILE.load(row) for page in pages for row in page):
            self._try_to_delete(self._unneeded(some))
            yield

    def erase(self, where: Conversation) -> int:
        return sum(self.delete(file) for file in self.of_conversation(where))

    def erase_without_message(self, actor_ref: str) -> None:
        """Delete an actor's files that no message names, even if their message might yet come."""
        for some in _in_batches(self.of_actor(actor_ref)):
            for file in self._without_message(some)[1]:
                self.delete(file)

    def _try_to_delete(self, files: Iterable[StoredFile]) -> None:
        """Delete files, except any that was sent since it was read.

        Failures are left to a sweep.
        """
        for file in files:
            try:
                self.delete(file, (("kept_until", "=", file.kept_until),))
            except StoreUnavailable:
                raise
            except Exception:  # Each Django storage has errors of its own.
                logger.exception(
                    "File %s could not be deleted. The next sweep tries again.", file.id
                )

    def delete(self, file: StoredFile, where: Where = ()) -> int:
        mark = Patch(FILE, [file.id], {"status": "deleting"}, {"kept_until": 0.0}, where=where)
        if not self._backend.apply(mark)[0]:
            return 0
        for marked in self._backend.get(FILE, [file.id]):  # Its path may have changed until now.
            file_bytes.delete(self._backend, marked)
        return self._backend.apply(Delete(FILE, [file.id]))[0]


def _in_batches(files: Iterator[StoredFile]) -> Iterator[list[StoredFile]]:
    while some := [*islice(files, _BATCH)]:
        yield some
