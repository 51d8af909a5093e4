"""After an outage, an operator retries all that it left in one step."""

import io
import json
import threading
from collections import defaultdict
from contextlib import suppress

import pytest
from django.core.management import CommandError, call_command

from chat_state import Retry
from chat_state.exceptions import RetryLater
from chat_state.testing.helpers import wait_until
from tests.admin.pages import confirm, links, outcome, page
from tests.support import sites
from tests.support.backends import ALL, DATABASES
from tests.support.events import mention

pytestmark = pytest.mark.backends(*DATABASES, "redis")


def leave_failures(make_channel, count, conversations, **options):
    """Every tenth has another error than the outage's."""

    def fail(thread, message):
        if int(message.text) % 10 == 9:
            raise KeyError("bug")
        raise OSError("model is overloaded")

    channel = make_channel(concurrency="serial", **options)
    channel.on_message(fail)
    for n in range(count):
        with suppress(KeyError, OSError):
            channel.dispatch(mention(str(n), conversation=f"c{n % conversations}"))


def in_order(count, conversations):
    found = {
        f"c{c}": [n for n in range(c, count, conversations) if n % 10 != 9]
        for c in range(conversations)
    }
    return {key: numbers for key, numbers in found.items() if numbers}


@pytest.mark.parametrize("delivery", ["inline", "background"])
def test_all_with_one_error_are_retried_in_order_while_the_page_returns(
    staff, make_channel, delivery
):
    leave_failures(make_channel, 70, 3)
    client, answered, go = staff(), defaultdict(list), threading.Event()
    channel = make_channel(concurrency="serial", delivery=delivery, retry=Retry(attempts=1))

    @channel.on_message
    def answer(thread, message):
        assert go.wait(60)
        answered[thread.conversation].append(int(message.text))
        assert message.text != "4"

    listing = page(client, "turn/", status="failed", q="overloaded OSError")
    assert "on all its pages: 63" in listing and "Next page" in listing
    form = page(client, links(listing, "/retry/?all")[0])
    assert "Retry 63 failed turns" in form
    after = confirm(client, form)
    assert 'value="overloaded OSError"' in after and "finished" not in after
    go.set()
    result = outcome(client, after)
    assert (
        "Finished, stopped or erased</th><td>62<" in result and "Failed again</th><td>1<" in result
    )
    assert (answered, len(channel.failed())) == (in_order(70, 3), 8)


def test_a_turn_that_fails_after_the_question_is_left_alone(staff, make_channel):
    leave_failures(make_channel, 2, 1)
    client = staff()
    form = page(client, links(page(client, "turn/"), "/discard/?all")[0])
    channel = make_channel()
    channel.on_message(lambda thread, message: 1 / 0)
    with suppress(ZeroDivisionError):
        channel.dispatch(mention("later"))
    outcome(client, confirm(client, form))
    assert [turn.event.text for turn in channel.failed()] == ["later"]


@pytest.mark.backends("postgres", "mariadb")
@pytest.mark.quick_for(["postgres"])
def test_under_celery(staff, make_channel, backend, store, tape, children, broker):
    leave_failures(make_channel, 70, 3)
    channel, client = make_channel(concurrency="serial", delivery="celery"), staff()
    listing = page(client, "turn/", q="overloaded")
    after = confirm(client, page(client, links(listing, "/retry/?all")[0]))
    wait_until(lambda: "running</th><td>63<" in page(client, links(after, "/batch/")[0]))
    bots = {"bot": ["celery", {"concurrency": "serial"}]}
    env = sites.project(backend, store, tape, bots, CELERY_BROKER_URL=broker.url)
    sites.celery(children, "tests.project.celery", env, *sites.WORKER, "-c", "2")
    assert "Finished, stopped or erased</th><td>63<" in outcome(client, after)
    states = {key: [*map(int, channel.thread(key).state())] for key in in_order(70, 3)}
    assert states == in_order(70, 3)


@pytest.mark.backends(*ALL)
def test_the_command(make_channel):
    def run(*arguments):
        call_command("retry_turns", *arguments, stdout=(out := io.StringIO()))
        return out.getvalue().strip()

    leave_failures(make_channel, 12, 2)
    channel, answered = make_channel(concurrency="serial"), defaultdict(list)

    @channel.on_message
    def answer(thread, message):
        answered[thread.conversation].append(int(message.text))
        assert message.text != "4"

    assert run("--dry-run", "--conversation", "c1") == "bot: would retry 6"
    assert (
        run("--error", "OVERLOADED oserror") == "bot: queued 11 again (ended: 10, failed again: 1)"
    )
    assert answered == in_order(12, 2)
    with pytest.raises(CommandError, match="typo"):
        run("--channel", "typo")


def test_the_overview_and_the_status_name_the_services(staff, make_channel):
    def status(*arguments):
        call_command("chat_state_status", *arguments, stdout=(out := io.StringIO()))
        return out.getvalue()

    channel = make_channel(retry=Retry())

    @channel.on_message
    def answer(thread, message):
        raise RetryLater(600, service=message.text.strip("-") or None)

    for number, service in enumerate(["crm", "<model>", "<model>", "-"]):
        channel.dispatch(mention(service, conversation=f"c{number}"))
    [counts] = (each["waiting_for_service"] for each in json.loads(status("--json"))["channels"])
    assert counts == {"<model>": 2, "crm": 1, "(unnamed)": 1}
    assert "2 wait for service '<model>'" in status()
    assert "<td>&lt;model&gt;</td><td>2</td>" in page(staff(), "overview/")
