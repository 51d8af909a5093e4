"""Every private name of Django and asgiref that we rely on. Each has a test of its own."""

import threading
from typing import Any

from asgiref.sync import AsyncToSync
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import QuerySet


def opened_by_test_case(connection: BaseDatabaseWrapper) -> list[bool]:
    """For each open ``atomic`` block, outermost first: whether a test case opened it."""
    return [bool(block._from_testcase) for block in connection.atomic_blocks]  # type: ignore[attr-defined]


def thread_waiting_for_loop() -> threading.Thread | None:
    """The thread that is blocked in ``async_to_sync`` until the running coroutine ends."""
    executor = getattr(AsyncToSync.executors, "current", None)
    return None if executor is None or executor._broken else executor._work_thread


def delete_in_one_statement(rows: QuerySet[Any]) -> int:
    """``delete()`` would select first if a receiver listens, and so lose our conditions."""
    return rows._raw_delete(rows.db)
