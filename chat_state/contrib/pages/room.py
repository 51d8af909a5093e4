"""What the open streams of one conversation share: what is stored, and the replies' drafts."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from weakref import WeakSet

from chat_state.contrib.pages.drafts import Drafts
from chat_state.contrib.pages.reading import ConversationReader, Stored
from chat_state.contrib.pages.view import View
from chat_state.contrib.pages.wakeups import Wakeups
from chat_state.exceptions import StoreUnavailable
from chat_state.log import logger
from chat_state.runtime.replies.chunks import StoredDraft
from chat_state.runtime.replies.content import LiveReply
from chat_state.runtime.setup import Setup
from chat_state.stores.records import Conversation, Turn

_MOST_TRIES = 50


class Room:
    """What the streams of one conversation share, with the last ``count`` items of its history."""

    def __init__(self, setup: Setup, conversation: Conversation, count: int) -> None:
        self.conversation, self.count, self.setup = conversation, count, setup
        self._reading, self._loading = (
            ConversationReader(setup, conversation, count),
            threading.Lock(),
        )
        self._stored = Stored("", View([], {}, {}), [])
        self._written_here: dict[tuple[str, int, str], LiveReply] = {}
        """By turn, attempt and reply: the streams of this process, which are ahead of the store."""
        self.readers: WeakSet[object] = WeakSet()
        self.followers: tuple[Wakeups, ...] = ()
        """The ``Wakeups`` of the readers whose streams have begun."""
        self.is_due = False
        """Whether a load has been asked for, and has not begun."""
        self.is_unreadable = False
        """Whether the last read has failed, and not for an outage. The room's streams then end."""

    def load(self, version: str | None = None) -> None:
        """Read the conversation anew, and wake its streams.

        A ``version`` that the head had before this call saves one read.
        """
        with self._loading:
            self.is_due = False
            version = self._version() if version is None else version
            for _try in range(_MOST_TRIES):
                stored = self._reading.read(version)
                if stored.version == (version := self._version()):
                    self._stored, self.is_unreadable = stored, False
                    break
            else:
                raise StoreUnavailable("The conversation changes faster than it can be read.")
        self.wake()

    def _version(self) -> str:
        return self.setup.turns.news([self.conversation.id], []).get(self.conversation.id, "")

    def contents(self) -> tuple[Stored, Drafts]:
        """What is stored, and the drafts of each unfinished turn's latest attempt."""
        stored, drafts = self._stored, {}
        for turn in stored.turns:
            if turn.is_requeued:
                continue
            read = self._reading.chunks.get(turn.id)
            here = [(key, s) for key, s in self._written_here.items() if key[0] == turn.id]
            attempt = max([turn.attempt, *(key[1] for key, _live in here)])
            own = {key[2]: live.draft() for key, live in here if key[1] == attempt}
            drafts[turn.id] = {**(read.drafts if read and read.attempt == attempt else {}), **own}
        return stored, drafts

    def wanted_chunks(self, count: int) -> list[str]:
        """The ids of the next ``count`` chunks of each turn that another process writes."""
        begun = (each for each in self._reading.chunks.values() if not self._is_written_here(each))
        return [each.chunk_id(ahead) for each in begun for ahead in range(count)]

    def _is_written_here(self, chunks: StoredDraft) -> bool:
        """Whether this process streams all of these drafts, so that their chunks need no poll.

        A reply that began before this room did is known from the store until its next piece.
        """
        heard = {
            key[2] for key in self._written_here if key[:2] == (chunks.turn_id, chunks.attempt)
        }
        return bool(heard) and heard >= chunks.drafts.keys()

    def take(self, news: Mapping[str, str]) -> bool:
        """Add the chunks that a poll has read. Return whether the room must be loaded anew."""
        if not self._loading.acquire(blocking=False):
            return False
        try:
            before = self._reading.chunks
            self._reading.chunks = {id_: each.read_on(news) for id_, each in before.items()}
            for id_, chunks in self._reading.chunks.items():
                if chunks.drafts.keys() != before[id_].drafts.keys():
                    self.wake()
                elif chunks.number != before[id_].number:
                    self._note_piece()
            return news.get(self.conversation.id, "") != self._stored.version
        finally:
            self._loading.release()

    def hear(self, turn: Turn, name: str, live: LiveReply) -> bool:
        """Take a piece streamed in this process. Return whether the room must be loaded anew."""
        if (key := (turn.id, turn.attempt, name)) in self._written_here:
            self._note_piece()
            return False
        if live.draft().is_empty:
            return False
        known = {each.id for each in self._stored.turns}
        kept = {k: each for k, each in self._written_here.items() if k[0] in (turn.id, *known)}
        self._written_here = kept | {key: live}
        self.wake()
        return turn.id not in known

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Catch an update's errors, so that the feed goes on for other conversations' streams."""
        try:
            yield
        except StoreUnavailable:
            pass  # The next read finds its version still behind.
        except Exception:
            logger.exception("The streams of a web chat end, since it cannot be read.")
            self.is_unreadable = True
            self.wake()

    def wake(self) -> None:
        """Wake the room's streams at once."""
        for follower in self.followers:
            follower.wake()

    def _note_piece(self) -> None:
        for follower in self.followers:
            follower.note_piece()
