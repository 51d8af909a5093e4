"""Keeps the views of all open streams of a process current, with one read of each store."""

import math
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any
from weakref import WeakSet

from django.conf import settings
from django.utils.translation import gettext as _

from chat_state import Channel, signals
from chat_state.contrib.pages import wakeups
from chat_state.contrib.pages.drafts import LiveView, with_drafts
from chat_state.contrib.pages.refusals import Refused
from chat_state.contrib.pages.room import Room
from chat_state.contrib.pages.view import NewerDrafts, View
from chat_state.exceptions import StoreUnavailable
from chat_state.process.heartbeat import heartbeat
from chat_state.process.threads import Pool, per_process
from chat_state.runtime.engine.shutdown import shutdown
from chat_state.runtime.replies import chunks
from chat_state.runtime.replies.content import LiveReply
from chat_state.runtime.setup import Setup
from chat_state.stores.chat.swap import PATIENCE
from chat_state.stores.chat.turns import TurnStorage
from chat_state.stores.outages import retry_on_outage
from chat_state.stores.records import Conversation, Turn

_LEAST_POLL_INTERVAL = 0.06
# A poll asks for this many more chunks than are written between two polls, so a reader catches up.
_SPARE_CHUNKS = 2
# With their chunks, that many conversations stay under SQLite's limit on parameters.
_MAX_STREAMS = 2000
_MAX_STREAMS_OF_ACTOR = 20
# Anyone can be any number of visitors, so the rest is kept for those who have signed in.
_VISITORS_SHARE = 0.75


class Reader:
    """One open stream's access to its room.

    It counts against the limit on streams until it is closed or collected.
    """

    def __init__(
        self,
        setup: Setup,
        conversation: Conversation,
        count: int,
        actor: str,
        visible: Callable[[View], View],
        is_visitor: bool,
    ) -> None:
        self._owner, self._live = (setup.scope.id, actor), LiveView(visible)
        self._wakeups: wakeups.Wakeups | None = None
        self.is_visitor = is_visitor
        with _mutex:
            if sum(each._owner == self._owner for each in _readers) >= _MAX_STREAMS_OF_ACTOR:
                raise Refused(429, _("You have too many chats open. Close some of them."))
            if not _may_open(is_visitor):
                raise Refused(503, _("The server has too many open streams. Try again shortly."))
            same = (r for r in _rooms.get(conversation.id, ()) if r.count == count)
            self.room = next(same, None) or Room(setup, conversation, count)
            _rooms[conversation.id] = {*_rooms.get(conversation.id, ()), self.room}
            self.room.readers.add(self)
            _readers.add(self)

    def view(self) -> tuple[View, NewerDrafts]:
        return self._live.update(*self.room.contents())

    def follow(self, follower: wakeups.Wakeups) -> None:
        """From now on ``follower`` is told, in any thread, when the view may have changed."""
        with _mutex:
            self._wakeups = follower
            self.room.followers += (follower,)
        _feed_of(self.room).add(self.room)

    def close(self) -> None:
        with _mutex:
            _readers.discard(self)
            self.room.readers.discard(self)
            self.room.followers = tuple(f for f in self.room.followers if f is not self._wakeups)
            _forget_if_empty(self.room)


class Feed:
    """Polls one store for changes to the rooms that have open streams.

    It needs no thread of its own: the heartbeat hands each read to a pool.
    """

    def __init__(self) -> None:
        self._rooms: set[Room] = set()
        self._reads, self._loads = Pool("feed", 1), Pool("views", 4)
        self._listening: ExitStack | None = None

    def add(self, room: Room) -> None:
        with _mutex:
            self._rooms.add(room)
            if self._listening is None:
                self._listening = ExitStack()
                self._listening.enter_context(shutdown.listening())
                self._read_soon(room.setup.turns)

    def load_soon(self, room: Room, version: str | None = None) -> None:
        """Schedule a reload of the room, unless one is scheduled. This does not block."""
        if not (room.is_due or room.is_unreadable):
            room.is_due = True
            self._loads.start(partial(_load, room, version))

    def _read_soon(self, turns: TurnStorage) -> None:
        heartbeat.after(_poll_interval(), partial(self._reads.start, partial(self._read, turns)))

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
        count = math.ceil(_poll_interval() / chunks.BATCH) + _SPARE_CHUNKS
        wanted = [id_ for room in rooms for id_ in room.wanted_chunks(count)]
        news = turns.news([*{room.conversation.id for room in rooms}], wanted)
        for room in rooms:
            with room.updating():
                if not room.is_unreadable and room.take(news):
                    self.load_soon(room, news.get(room.conversation.id, ""))


def view_of(
    setup: Setup, conversation: Conversation, count: int, version: str | None = None
) -> View:
    """Read a view once, for a request that opens no stream. ``version`` is as for ``Room.load``."""
    room = Room(setup, conversation, count)
    retry_on_outage(partial(room.load, version), PATIENCE)
    return with_drafts(*room.contents())


def _poll_interval() -> float:
    return max(_LEAST_POLL_INTERVAL, wakeups.interval())


def _feed_of(room: Room) -> Feed:
    return per_process(room.setup.store, "feed", Feed)


def _load(room: Room, version: str | None) -> None:
    with room.updating():
        room.load(version)


def _may_open(is_visitor: bool) -> bool:
    most = getattr(settings, "CHAT_STATE_MAX_STREAMS", _MAX_STREAMS)
    if is_visitor and sum(each.is_visitor for each in _readers) >= most * _VISITORS_SHARE:
        return False
    return len(_readers) < most


def _forget_if_empty(room: Room) -> bool:
    if not room.readers and room in (same := _rooms.get(room.conversation.id, set())):
        _rooms[room.conversation.id] = same - {room}
        if same == {room}:
            del _rooms[room.conversation.id]
    return not room.readers


def hear_piece(turn: Turn, name: str, live: LiveReply) -> None:
    """Pass a piece that this process has streamed to the open streams of its conversation."""
    for room in _rooms.get(turn.conversation.id, ()):
        if room.hear(turn, name, live):
            _load_if_followed(room)


def watch_turns(channel: Channel[Any]) -> None:
    """Have the end of a turn in this process reach its streams without waiting for a poll."""
    for signal in (signals.turn_finished, signals.turn_failed):
        signal.connect(_hear_end, sender=channel)


def _hear_end(sender: Channel[Any], conversation: str, **details: object) -> None:
    for room in _rooms.get(sender.scope.conversation(conversation).id, ()):
        _load_if_followed(room)


def _load_if_followed(room: Room) -> None:
    """Schedule a reload of a room whose streams have begun.

    Any other room is loaded by its request, whose data another thread may not see.
    """
    if room.followers:
        _feed_of(room).load_soon(room)


_mutex = threading.RLock()
_readers: WeakSet[Reader] = WeakSet()
_rooms: dict[str, set[Room]] = {}
"""Rooms by conversation id. Readers that want more history than others have their own room."""
