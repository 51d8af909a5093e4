"""Many notices in one transaction, from its start until each is a stored turn."""

import resource
from functools import partial
from time import monotonic
from unittest.mock import patch
from uuid import uuid4

from django.db import transaction

from benchmarks.timing import table
from chat_state import Channel, Notice, StoreConfig
from chat_state.runtime.delivery.celery import CeleryDelivery
from tests.support import backends
from tests.support.processes import Child


def _no_wake(*arguments: object) -> None:
    """No turn is to run."""


def send(size: int) -> list[str]:
    store = backends.make_store("postgres", uuid4().hex)
    bot = Channel(uuid4().hex, delivery="celery", store=StoreConfig(adapter=store))
    bot.on_notice("done")(lambda thread, notice: None)
    memory, started_at = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, monotonic()
    with patch.object(CeleryDelivery, "wake", _no_wake), transaction.atomic("postgres"):
        for number in range(size):
            bot.dispatch(Notice(id=str(number), conversation=f"c{number}", name="done"))
        inside = monotonic() - started_at
    after = monotonic() - started_at - inside
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory) / 1024
    stored = bot.setup.turns.census(bot.scope, store.now()).waiting
    return [f"{stored:,}", f"{inside:.1f}", f"{after:.1f}", f"{grown:.0f}"]


def run() -> None:
    heads = ["Notices", "In the transaction, s", "After its commit, s", "MiB"]
    rows = (Child(partial(send, size)).result() for size in (10_000, 100_000))
    table("Notices in one transaction, on PostgreSQL", heads, rows)
