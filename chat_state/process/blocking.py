"""Logs the code that blocks our event loop, and so holds up its other turns."""

import asyncio
import threading
import traceback
from itertools import takewhile

from chat_state.internals import frame_of_thread
from chat_state.log import logger
from chat_state.process.heartbeat import heartbeat

_EVERY = 0.5


def report_blocking(loop: asyncio.AbstractEventLoop) -> None:
    """Start logging the tasks that block ``loop``.

    Call this in the loop's thread. A task is blocking if it is running at two checks in a row, with
    no pause between them.
    """
    thread, has_paused = threading.get_ident(), threading.Event()
    seen: object = None
    reported: object = None

    def look() -> None:
        nonlocal seen, reported
        heartbeat.after(_EVERY, look)
        task = asyncio.current_task(loop)
        if task and task is seen and task is not reported and not has_paused.is_set():
            reported = task
            logger.warning(
                "An async handler has blocked the event loop for over %g s, and all other async "
                "turns wait for it. Await an async client, or use sync_to_async. It is in: %s",
                _EVERY,
                _calls_in(thread),
            )
        if task and (task is not seen or has_paused.is_set()):
            has_paused.clear()
            loop.call_soon_threadsafe(has_paused.set)
        seen = task

    heartbeat.after(_EVERY, look)


def _calls_in(thread: int) -> str:
    frames = traceback.walk_stack(frame_of_thread(thread))
    own = takewhile(lambda pair: pair[0].f_globals.get("__name__") != "asyncio.events", frames)
    names = [f"{f.f_globals.get('__name__')}.{f.f_code.co_qualname}:{line}" for f, line in own]
    return " > ".join(reversed(names))
