"""The private names of asgiref and of web servers that the web chat relies on. Each has a test."""

import inspect
import sys
from collections.abc import Iterator
from socketserver import ThreadingMixIn
from typing import Any

from asgiref.sync import SyncToAsync


def release_request_thread() -> None:
    """Under ASGI, end the thread that has run this request's sync code.

    asgiref keeps it until the response has ended, and starts another if one is needed again.
    """
    context = SyncToAsync.thread_sensitive_context.get(None)
    is_ours = context is not None and getattr(context, "_executor", None) is None
    if context and is_ours and (pool := SyncToAsync.context_to_thread_executor.pop(context, None)):
        pool.shutdown(wait=False)


def requests_at_once() -> float | None:
    """How many requests the WSGI server that has called us serves at once, if it is known.

    No server puts that into the environ, so it is read from the server's object on the stack.
    """
    for caller in _calling_objects():
        if isinstance(caller, ThreadingMixIn):  # As in runserver: a new thread for each request.
            return float("inf")
        classes = _class_names(caller)
        if "gunicorn.workers.gthread.ThreadWorker" in classes:
            return int(caller.cfg.threads)
        if "gunicorn.workers.base_async.AsyncWorker" in classes:
            return int(caller.cfg.worker_connections)
        if "gevent.pywsgi.WSGIServer" in classes:
            size = (caller.pool is not None and caller.pool.size) or float("inf")
            return size if _has_gevent_patched_waits() else 1
    return None


def _has_gevent_patched_waits() -> bool:
    """Whether gevent has patched threading and time. If not, a waiting stream stops the server."""
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and all(map(monkey.is_module_patched, ("threading", "time")))


def is_called_by_test_client() -> bool:
    """Whether Django's test client is on the stack.

    Its environ is that of a server with one thread, and a script may use it outside a test.
    """
    return any("django.test.client.ClientHandler" in _class_names(c) for c in _calling_objects())


def _class_names(instance: object) -> set[str]:
    return {f"{kind.__module__}.{kind.__name__}" for kind in type(instance).__mro__}


def _calling_objects() -> Iterator[Any]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_varnames[:1] == ("self",):
            yield frame.f_locals.get("self")
