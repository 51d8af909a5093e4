"""Keeps the views of all open streams of a process current, with one read of each store."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from weakref import WeakSet

from django.conf import settings
from django.utils.translation import gettext as _

from chat_state.contrib.web.drafts import with_drafts
from chat_state.contrib.web.reading import Reading, Stored
from chat_state.contrib.web.refusals import Refused
from chat_state.contrib.web.view import View
from chat_state.exceptions import StoreUnavailable
from chat_state.log import logger
from chat_state.process.heartbeat import heartbeat
from chat_state.process.threads import Pool, per_process
from chat_state.runtime.engine.shutdown import shutdown
from chat_state.runtime.replies import chunks
from chat_state.runtime.replies.content import Draft, Source
from chat_state.runtime.setup import Setup
from chat_state.stores.outages import persistently
from chat_state.stores.records import Conversation, Turn
from chat_state.stores.turn_storage import PATIENCE, TurnStorage

_EVERY = 0.06
# Of a turn's next chunks. More than are written between two reads, so a reader catches up.
_AHEAD = 3
# With their chunks, that many conversations stay under SQLite's limit on parameters.
_MAX_STREAMS = 2000
_MAX_STREAMS_OF_ACTOR = 20
_MOST_TRIES = 50


class Room:
    """What all readers of one conversation share."""

    def __init__(self, setup: Setup, conversation: Conversation, count: int) -> None:
        self.conversation, self.count, self._setup = conversation, count, setup
        self._reading, self._loading = Reading(setup, conversation, count), threading.Lock()
        self._stored = Stored("", View([], {}, {}), [])
        self._written_here: dict[tuple[str, int, str], Source] = {}
        """By turn, attempt and reply: the streams of this process, which are ahead of the store."""
        self.readers: WeakSet[Reader] = WeakSet()
        self.is_due = False
        self.is_unreadable = False
        """Whether its last read has failed, and not for an outage. Its streams then end."""

    def load(self) -> None:
        with self._loading:
            self.is_due, version = False, self._version()
            for _try in range(_MOST_TRIES):
                stored = self._reading.read(version)
                if stored.version == (version := self._version()):
                    self._stored, self.is_unreadable = stored, False
                    break
            else:
                raise StoreUnavailable("The conversation changes faster than it can be read.")
        self.wake()

    def _version(self) -> str:
        return self._setup.turns.news([self.conversation.id], {}).get(self.conversation.id, "")

    def view(self) -> View:
        stored, drafts = self._stored, dict[str, Mapping[str, Draft]]()
        for turn in stored.turns:
            read = self._reading.chunks.get(turn.id)
            here = [(key, s) for key, s in self._written_here.copy().items() if key[0] == turn.id]
            attempt = max([turn.attempt, *(key[1] for key, _source in here)])
            own = {key[2]: source.draft() for key, source in here if key[1] == attempt}
            drafts[turn.id] = {**(read.drafts if read and read.attempt == attempt else {}), **own}
        return with_drafts(stored, drafts)

    def wanted_steps(self) -> dict[str, str]:
        begun = self._reading.chunks.copy().values()
        return {each.step_id(ahead): each.turn_id for each in begun for ahead in range(_AHEAD)}

    def take(self, news: Mapping[str, str]) -> bool:
        """Add the chunks among them. Says whether it must be loaded anew."""
        if not self._loading.acquire(blocking=False):
            return False
        try:
            before = self._reading.chunks
            self._reading.chunks = {id_: each.read_on(news) for id_, each in before.items()}
            if self._reading.chunks != before:
                self.wake()
            return news.get(self.conversation.id, "") != self._stored.version
        finally:
            self._loading.release()

    def hear(self, turn: Turn, name: str, source: Source) -> None:
        if (key := (turn.id, turn.attempt, name)) not in self._written_here:
            known = {turn.id, *(each.id for each in self._stored.turns)}
            kept = {k: each for k, each in self._written_here.copy().items() if k[0] in known}
            self._written_here = kept | {key: source}
        self.wake()

    @contextmanager
    def updating(self) -> Iterator[None]:
        """For the feed, where one conversation's error must stop no other's streams."""
        try:
            yield
        except StoreUnavailable:
            pass  # The next read finds its version still behind.
        except Exception:
            logger.exception("The streams of a web chat end, since it cannot be read.")
            self.is_unreadable = True
            self.wake()

    def wake(self) -> None:
        for reader in _listed(self.readers):
            reader.wake()


class Reader:
    """One open stream. It counts against the limit until it is closed or collected."""

    def __init__(
        self,
        setup: Setup,
        conversation: Conversation,
        count: int,
        actor: str,
        visible: Callable[[View], View],
    ) -> None:
        self._owner, self._visible = (setup.scope.id, actor), visible
        self.wake: Callable[[], object] = lambda: None
        self._feed = per_process(setup.store, "feed", Feed)
        self._turns = setup.turns
        with _mutex:
            if sum(each._owner == self._owner for each in _readers) >= _MAX_STREAMS_OF_ACTOR:
                raise Refused(429, _("You have too many chats open. Close some of them."))
            if len(_readers) >= getattr(settings, "CHAT_STATE_MAX_STREAMS", _MAX_STREAMS):
                raise Refused(503, _("The server has too many open streams. Try again shortly."))
            same = (r for r in _rooms.get(conversation.id, ()) if r.count == count)
            self.room = next(same, None) or Room(setup, conversation, count)
            _rooms[conversation.id] = {*_rooms.get(conversation.id, ()), self.room}
            self.room.readers.add(self)
            _readers.add(self)

    def view(self) -> View:
        return self._visible(self.room.view())

    def follow(self, wake: Callable[[], object]) -> None:
        """From now on ``wake`` is called, in any thread, when the view may have changed."""
        self.wake = wake
        self._feed.add(self.room, self._turns)

    def close(self) -> None:
        with _mutex:
            _readers.discard(self)
            self.room.readers.discard(self)
            _forget_if_empty(self.room)


class Feed:
    """It needs no thread of its own: the heartbeat hands each read to a pool."""

    def __init__(self) -> None:
        self._rooms: set[Room] = set()
        self._reads, self._loads = Pool("feed", 1), Pool("views", 4)
        self._listening: ExitStack | None = None

    def add(self, room: Room, turns: TurnStorage) -> None:
        with _mutex:
            self._rooms.add(room)
            if self._listening is None:
                self._listening = ExitStack()
                self._listening.enter_context(shutdown.listening())
                self._read_soon(turns)

    def _read_soon(self, turns: TurnStorage) -> None:
        heartbeat.after(_EVERY, partial(self._reads.start, partial(self._read, turns)))

    def _read(self, turns: TurnStorage) -> None:
        with _mutex:
            self._rooms = rooms = {room for room in self._rooms if not _forget_if_empty(room)}
            if not rooms and self._listening:
                self._listening.close()
                self._listening = None
                return
            rooms = set(rooms)
        try:
            with suppress(StoreUnavailable):
                self._update(rooms, turns)
        finally:
            self._read_soon(turns)

    def _update(self, rooms: set[Room], turns: TurnStorage) -> None:
        for room in rooms if shutdown.has_begun else ():
            room.wake()
        steps = {id_: turn for room in rooms for id_, turn in room.wanted_steps().items()}
        news = turns.news([*{room.conversation.id for room in rooms}], steps)
        for room in rooms:
            with room.updating():
                if not room.is_unreadable and room.take(news) and not room.is_due:
                    room.is_due = True
                    self._loads.start(partial(_load, room))


def view_of(setup: Setup, conversation: Conversation, count: int) -> View:
    """For a request that opens no stream."""
    room = Room(setup, conversation, count)
    persistently(room.load, PATIENCE)
    return room.view()


def _load(room: Room) -> None:
    with room.updating():
        room.load()


def _listed(readers: WeakSet[Reader]) -> list[Reader]:
    with _mutex:
        return list(readers)


def _forget_if_empty(room: Room) -> bool:
    if not room.readers and room in (same := _rooms.get(room.conversation.id, set())):
        _rooms[room.conversation.id] = same - {room}
        if same == {room}:
            del _rooms[room.conversation.id]
    return not room.readers


def _hear(turn: Turn, name: str, source: Source) -> None:
    for room in _rooms.get(turn.conversation.id, ()):
        room.hear(turn, name, source)


_mutex = threading.RLock()
_readers: WeakSet[Reader] = WeakSet()
_rooms: dict[str, set[Room]] = {}
"""By conversation. Readers that want more of its history than others have a room of their own."""
chunks.listeners.append(_hear)
