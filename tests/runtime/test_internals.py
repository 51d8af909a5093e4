"""The private names in ``chat_state.internals`` are still there, and still mean the same."""

import asyncio
import threading

from asgiref.sync import async_to_sync
from django.db import connection, transaction

from chat_state import internals, models


def test_a_test_cases_block_is_told_from_a_users(db):
    with transaction.atomic():
        assert internals.opened_by_test_case(connection) == [True, False]


def test_the_thread_that_waits_for_a_coroutine_is_found():
    async def ask():
        return internals.thread_waiting_for_loop()

    assert async_to_sync(ask)() is threading.current_thread()
    assert asyncio.run(ask()) is None


def test_a_delete_is_one_statement(db, django_assert_num_queries):
    models.Subscription.objects.create(id="one", key="k")
    with django_assert_num_queries(1):
        assert internals.delete_in_one_statement(models.Subscription.objects.filter(id="one")) == 1
