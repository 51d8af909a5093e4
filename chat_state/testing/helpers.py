import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from uuid import uuid4

from django.db import connections

from chat_state.stores import StateStore

T = TypeVar("T")

BRIEF = 0.05
"""A TTL to wait out. No test expects anything to happen within it."""
LONG = 600


def wait_until(condition: Callable[[], T | None], timeout: float = 30) -> T:
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"Still not true after {timeout} s: {condition}")
        time.sleep(0.01)
    return result


def outlast(store: StateStore, ttl: float = BRIEF) -> None:
    """Wait until ``ttl`` has passed on the store's clock, without touching the keys under test."""
    timer = uuid4().hex
    store.set(timer, True, ttl + 0.01)
    wait_until(lambda: not store.get(timer))
    store.delete(timer)


def in_threads(count: int, work: Callable[[int, threading.Barrier], T]) -> list[T]:
    barrier = threading.Barrier(count, timeout=60)

    def run(number: int) -> T:
        try:
            return work(number, barrier)
        except BaseException:
            barrier.abort()
            raise
        finally:
            connections.close_all()

    # By default a thread runs for 5 ms at a time, which hides the races of a store in memory.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(count) as pool:
            futures = [pool.submit(run, number) for number in range(count)]
    finally:
        sys.setswitchinterval(interval)
    futures.sort(key=lambda future: isinstance(future.exception(), threading.BrokenBarrierError))
    return [future.result() for future in futures]
