"""The list of a channel's conversations. Each new transcript entry moves its chat to the top."""

from collections.abc import Iterator, Sequence

from chat_state.stores.backend import ID, PAGE, Backend, Delete, Patch, Put, Range
from chat_state.stores.chat.fences import write_fenced
from chat_state.stores.kinds import CHAT, ENTRY
from chat_state.stores.records import Conversation, Entry, Fence, StoredChat
from chat_state.stores.schema import Row, Where

_NOW = {"created_at": 0.0, "updated_at": 0.0}
_OF_FIRST_ENTRY = ("created_at", "user_id", "user_ref", "tenant")


class ChatStorage:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def latest_first(
        self, index: str, group: str, before: tuple[float, str] | None, page_size: int
    ) -> Iterator[tuple[StoredChat, Entry]]:
        """The chats that have any entry, each with its oldest entry, which may have expired."""
        query = Range(CHAT[index], (group,), CHAT.fields, page_size, descending=True, after=before)
        for page in self._backend.pages(query):
            chats = [*map(CHAT.load, page)]
            ids = [chat.id for chat in chats]
            oldest = self._backend.first_of_each(ENTRY["conversation"], ids, ENTRY.fields)
            yield from ((chat, ENTRY.load(oldest[chat.id])) for chat in chats if chat.id in oldest)

    def of_user(self, user_ref: str) -> Iterator[StoredChat]:
        return self._backend.records(CHAT["user"], user_ref)

    def get(self, id_: str) -> StoredChat | None:
        return next(iter(self._backend.get(CHAT, [id_])), None)

    def in_inbox(self, scope_id: str, *, is_taken: bool | None = None) -> Iterator[StoredChat]:
        """The chats in the staff inbox. The one that has been there longest comes first."""
        has_assignee: Where = (("assignee", "not in" if is_taken else "in", [""]),)
        where = () if is_taken is None else has_assignee
        return self._backend.records(CHAT["staff"], scope_id, where=where)

    def forget_old_words(self, scope_id: str, before: float) -> None:
        """Clear the old reasons and titles in the inbox, whose chats outlive their entries."""
        is_idle: Where = (("updated_at", "<=", before),)
        for page in self._backend.pages(Range(CHAT["staff"], (scope_id,), ID, PAGE, stop=before)):
            ids = [row[0] for row in page]
            for name, where in (("staff_reason", ()), ("title", is_idle)):
                has_words: Where = (*where, (name, "not in", [""]))
                self._backend.apply(Patch(CHAT, ids, {name: ""}, where=has_words))

    def ask_for_staff(self, fence: Fence | None, conversation: Conversation, reason: str) -> None:
        write_fenced(self._backend, fence, [entering_inbox(conversation, staff_reason=reason)])

    def forget_reason(self, conversation: Conversation) -> None:
        self._backend.apply(Patch(CHAT, [conversation.id], {"staff_reason": ""}))

    def set_title(self, fence: Fence | None, conversation: Conversation, title: str) -> None:
        put = Put(CHAT, _row(conversation, title=title), _NOW, tuple(_NOW))
        write_fenced(self._backend, fence, [put])

    def rename(self, conversation: Conversation, title: str) -> bool:
        """As ``set_title``, but False if there is no such chat."""
        patch = Patch(CHAT, [conversation.id], CHAT.to_stored(conversation.id, {"title": title}))
        return bool(self._backend.apply(patch)[0])

    def forget_user(self, user_ref: str) -> None:
        """Delete a user's chats, once their entries are gone.

        A chat with other users' entries stays listed, without this user's details.
        """
        nobodys = dict.fromkeys(("user_id", "user_ref", "tenant", "title", "staff_reason"), "")
        for page in self._backend.pages(Range(CHAT["user"], (user_ref,), ID, PAGE)):
            self._delete_empty(page)
            self._backend.apply(Patch(CHAT, [row[0] for row in page], nobodys))

    def sweep(self) -> Iterator[None]:
        """Delete the chats that have no entry left, in any channel. Yields after each page."""
        for scope_id in self._backend.groups(CHAT["latest"]):
            for page in self._backend.pages(Range(CHAT["latest"], (scope_id,), ID, PAGE)):
                self._delete_empty(page)
                yield

    def _delete_empty(self, page: Sequence[Sequence[object]]) -> None:
        """Delete the page's empty chats.

        A new entry changes ``updated_at``, and so keeps its chat.
        """
        seen = {str(id_): updated_at for id_, updated_at, _ in page}
        in_use = self._backend.first_of_each(ENTRY["conversation"], [*seen], ID)
        empty = [
            Delete(CHAT, [id_], (("updated_at", "=", seen[id_]), ("staff_since", "=", None)))
            for id_ in seen.keys() - in_use
        ]
        if empty:
            self._backend.apply(*empty)


def listing(entry: Entry, tenant: str = "") -> Put:
    """The write that lists a new entry's chat, or moves it to the top."""
    has_user = entry.user_id or entry.user_ref != entry.conversation.owner_ref(None)
    user = {"user_id": entry.user_id, "user_ref": entry.user_ref if has_user else ""}
    return Put(CHAT, _row(entry.conversation, tenant=tenant, **user), _NOW, _OF_FIRST_ENTRY)


def entering_inbox(conversation: Conversation, **fields: str) -> Put:
    """The write that puts a chat into the inbox.

    A chat that is there already keeps its position.
    """
    times = _NOW | {"staff_since": 0.0}
    return Put(CHAT, _row(conversation, **fields), times, tuple(times))


def leaving_inbox(conversation: Conversation) -> Patch:
    return Patch(CHAT, [conversation.id], {"staff_since": None, "staff_reason": "", "assignee": ""})


def _row(conversation: Conversation, **fields: str) -> Row:
    row = conversation._asdict() | fields | {"web_ref": conversation.web_ref}
    return CHAT.to_stored(conversation.id, row)
