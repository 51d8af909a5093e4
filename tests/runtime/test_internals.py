"""The private names in ``chat_state.internals`` are still there, and still mean the same."""

import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, copy_context

from asgiref.sync import async_to_sync, sync_to_async
from django.db import connection, transaction
from django.utils import translation

from chat_state import internals, models
from chat_state.process.loop import shared_loop
from chat_state.testing.helpers import wait_until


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


def test_async_to_sync_can_be_given_a_loop_and_keeps_its_waiting_thread():
    async def ask():
        return asyncio.get_running_loop(), await sync_to_async(threading.current_thread)()

    (first, thread), (second, _) = shared_loop.call(ask), shared_loop.call(ask)
    assert (first, thread) == (second, threading.current_thread())
    assert async_to_sync(ask)()[0] is not first


def test_sync_calls_can_be_sent_elsewhere_than_to_the_waiting_thread():
    async def ask(executor):
        internals.forget_waiting_thread()
        internals.send_sync_calls_to(executor)
        return await sync_to_async(threading.current_thread)()

    with ThreadPoolExecutor(1) as executor:
        theirs = executor.submit(threading.current_thread).result()
        assert Context().run(async_to_sync(ask), executor) is theirs


def test_a_context_takes_its_locals_to_another_thread():
    with translation.override("de"), ThreadPoolExecutor(1) as executor:
        seen = executor.submit(internals.run_in_context, copy_context(), translation.get_language)
    assert seen.result() == "de"


def test_the_running_loop_and_the_calling_frame_are_found():
    async def ask():
        assert internals.running_loop() is asyncio.get_running_loop()
        return internals.calling_frame().f_code.co_name

    assert (internals.running_loop(), asyncio.run(ask())) == (None, "ask")


def test_a_hook_at_exit_can_still_use_an_executor():
    script = (
        "from chat_state.internals import before_threads_end\n"
        "before_threads_end(lambda: pool.submit(print, 'ran').result())\n"
        "from concurrent.futures import ThreadPoolExecutor; pool = ThreadPoolExecutor()"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "ran\n"


def test_a_test_cases_guard_is_found(db):
    assert "test" in internals.database_guard().__module__


def test_another_thread_can_have_the_main_thread_make_a_call():
    callers = []
    call = threading.Thread(
        target=internals.call_in_main_thread,
        args=[lambda: callers.append(threading.current_thread())],
    )
    call.start(), call.join()
    assert wait_until(lambda: callers) == [threading.main_thread()]
