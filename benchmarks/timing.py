"""Times contenders in turns, so that a change in the machine's mood hits all of them alike."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from itertools import count
from statistics import median, quantiles
from time import perf_counter
from typing import NamedTuple

Batch = Callable[[int], list[float]]
"""Does its work so many times, and returns the seconds of each."""

loop = asyncio.new_event_loop()


class Timing(NamedTuple):
    median: float
    p99: float

    @classmethod
    def of(cls, seconds: list[float]) -> "Timing":
        return cls(median(seconds) * 1000, quantiles(seconds, n=100, method="inclusive")[98] * 1000)

    def __str__(self) -> str:
        return f"{self.median:.3f} ({self.p99:.2f})"


def blocking(work: Callable[[int], object]) -> Batch:
    """``work`` gets a number that is new each time."""
    numbers = count()

    def once() -> float:
        number, started = next(numbers), perf_counter()
        work(number)
        return perf_counter() - started

    return lambda times: [once() for _ in range(times)]


def awaited(work: Callable[[int], Awaitable[object]]) -> Batch:
    """Timed inside one long-lived loop, so that starting the loop costs it nothing."""
    numbers = count()

    async def once() -> float:
        number, started = next(numbers), perf_counter()
        await work(number)
        return perf_counter() - started

    async def batch(times: int) -> list[float]:
        return [await once() for _ in range(times)]

    return lambda times: loop.run_until_complete(batch(times))


def interleave(
    contenders: Mapping[str, Batch], rounds: int = 20, size: int = 50
) -> dict[str, Timing]:
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for batch in contenders.values():
        batch(size)
    for round_ in range(rounds):
        for name in list(contenders)[:: -1 if round_ % 2 else 1]:
            samples[name] += contenders[name](size)
    return {name: Timing.of(seconds) for name, seconds in samples.items()}


def table(title: str, header: list[str], rows: Iterable[Iterable[object]]) -> None:
    print(f"\n{title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
