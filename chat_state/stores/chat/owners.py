"""Which conversations are one user's alone."""

from collections.abc import Iterator

from chat_state.stores.backend import ID, PAGE, Backend, Delete, Get, Lacks, Put, Range
from chat_state.stores.chat.fences import write_fenced
from chat_state.stores.ids import digest
from chat_state.stores.kinds import CHAT, HEAD, KINDS, OWNER
from chat_state.stores.records import Conversation, Fence, Owner, Scope


class OwnerStorage:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def note(self, conversation: Conversation, user_ref: str, fence: Fence | None) -> None:
        put = noting(conversation, user_ref)
        if not self._backend.find(Get(OWNER, (put.row["id"],))):
            write_fenced(self._backend, fence, [put])

    def conversations_of(self, user_ref: str) -> list[Conversation]:
        owners = self._backend.records(OWNER["user"], user_ref)
        return sorted((owner.conversation for owner in owners), key=lambda each: each.key)

    def web_chats_without_owner(self, web_ref: str) -> Iterator[Conversation]:
        """An actor's web chats that have no owner's record, as one that has only notices."""
        for page in self._backend.pages(Range(CHAT["web"], (web_ref,), CHAT.fields, PAGE)):
            chats = [*map(CHAT.load, page)]
            owned = self._backend.first_of_each(OWNER["conversation"], [c.id for c in chats], ID)
            yield from (chat.where for chat in chats if chat.id not in owned)

    def sweep(self, scope: Scope, dry_run: bool) -> Iterator[int]:
        """Forget the owners of the conversations of which nothing else is left."""
        query = Range(OWNER["channel"], (scope.id,), ("conversation_ref", "id"), PAGE)
        for page in self._backend.pages(query):
            ids = [row[0] for row in page]
            found = self._backend.read([Get(k, ids) for k in KINDS if k.one_per_conversation]).found
            empty = self._empty({*ids} - {row[0] for rows in found for row in rows})
            left = [row for row in page if row[0] in empty]
            yield sum(dry_run or self._forget(row[1], row[0]) for row in left)

    def _empty(self, conversation_ids: set[str]) -> set[str]:
        """The conversations among these that have no indexed record other than an owner."""
        indexes = (kind.indexes.get("conversation") for kind in KINDS[::-1] if kind is not OWNER)
        for index in filter(None, indexes):
            conversation_ids -= self._backend.first_of_each(index, [*conversation_ids], ID).keys()
        return conversation_ids

    def _forget(self, owner_id: str, conversation_id: str) -> bool:
        """Delete an owner record, unless a turn has come meanwhile, which may have relied on it."""
        is_idle = Lacks(HEAD, conversation_id)
        return write_fenced(self._backend, None, [Delete(OWNER, (owner_id,))], before=[is_idle])


def noting(conversation: Conversation, user_ref: str) -> Put:
    """The write that says that a conversation is this user's."""
    owner = Owner(conversation, digest(conversation.id, "owner", user_ref), user_ref)
    return Put(OWNER, OWNER.row(owner))
