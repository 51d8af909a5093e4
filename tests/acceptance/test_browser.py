"""The demo's chat page and the admin, in Chromium. SCREENSHOTS names a folder for pictures."""

import json
import os
import re
import shutil
import sys
from collections import defaultdict
from contextlib import suppress
from subprocess import CalledProcessError

import pytest

from chat_state.testing.helpers import wait_until
from tests.support import sites
from tests.support.models import calls, says
from tests.support.servers import Postgres, Redis, free_port

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=30_000)


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=["--disable-quic"])
        tab, errors = browser.new_page(viewport={"width": 1280, "height": 860}), []
        tab.on("pageerror", lambda error: errors.append(error))  # noqa: PLW0108
        yield tab
        browser.close()
    assert errors == []


@pytest.fixture
def demo(example, children):
    class Demo:
        env, manage = example(THINKING_SECONDS="0.1")
        manage, port = staticmethod(manage), free_port()

        def start(self, **variables):
            serve = ("manage.py", "runserver", "--noreload", str(self.port))
            self.server = children.start(*serve, env=self.env | variables)
            return sites.wait_for_site(f"http://127.0.0.1:{self.port}/")

        def wait_for(self, **figures):
            def reached():
                with suppress(CalledProcessError):  # It fails while a turn is stalled.
                    serial = json.loads(self.manage("chat_state_status", "--json"))["channels"][0]
                    return serial.items() >= figures.items()

            wait_until(reached, 90)

        def crash(self):
            children.kill(self.server)

    return Demo()


def shoot(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png")


def say(page, text):
    page.fill("#text", text)
    page.keyboard.press("Enter")


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def log_in(page, demo):
    page.get_by_role("link", name="Admin").click()
    page.fill("#id_username", "demo")
    page.fill("#id_password", demo.manage("demo_admin").split()[-1])
    page.keyboard.press("Enter")
    expect(page.locator("#user-tools")).to_be_visible()


def at_both_widths(page, name):
    for width in (390, 1280):
        page.set_viewport_size({"width": width, "height": 860})
        cut = page.locator("#content a.button").evaluate_all(
            """buttons => buttons.filter(button => button.getBoundingClientRect().right
                > (button.closest('.results') ?? document.body).getBoundingClientRect().right)"""
        )
        shoot(page, name if width == 1280 else f"{name}-phone")
        assert (fits(page), cut) == (True, []), (name, width)


def outcomes(page, *expected):
    expect(page.locator("#lines .outcome")).to_have_text(list(expected))


def replies(page, *beginnings):
    expect(page.locator(".bot .bubble")).to_have_text(
        [re.compile(f"^{each}") for each in beginnings]
    )


def test_a_refund_survives_a_restart_and_is_paid_once(page, demo):
    page.goto(demo.start())
    say(page, "Refund order 42")
    replies(page, "I can refund")
    page.click("#twice")
    outcomes(page, "queued", "queued", "duplicate")
    replies(page, "I can refund", "Noted")
    demo.crash()
    demo.start()
    page.reload()
    expect(page.locator("#state")).to_contain_text(re.compile(r"review.*42.*messages=2", re.S))
    before = ["queued", "queued", "duplicate"]
    for button, outcome in [
        ("#stranger", "forbidden"),
        (".choices .primary", "queued"),
        (".choices .primary", "already_decided"),
    ]:
        page.click(button)
        before.append(outcome)
        outcomes(page, *before)
    expect(page.locator("#refunds")).to_have_text("1")
    expect(page.locator(".choices.decided small")).to_have_text("Approved")
    shoot(page, "chat")
    say(page, "<b>what did I say?</b>")
    expect(page.locator(".bot .bubble").last).to_contain_text("Refund order 42")
    assert page.locator("#lines b").count() == 0
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 390, "height": 800})
    page.click("#twice")
    expect(page.locator("#lines li").last).to_be_in_viewport()
    assert fits(page)
    shoot(page, "chat-phone")


def test_a_message_whose_server_is_killed_and_that_is_sent_again_is_paid_once(page, demo):
    page.goto(demo.start(THINKING_SECONDS="600"))

    def lose_the_answer(route):
        route.fetch()
        demo.wait_for(running=1)
        demo.crash()
        route.abort()

    page.route("**/message/", lose_the_answer, times=1)
    say(page, "Refund order 77")
    expect(page.locator("#problem")).to_contain_text("Send it again")
    expect(page.locator("#text")).to_have_value("Refund order 77")
    demo.start()
    page.reload()
    replies(page, "I can refund order 77")
    expect(page.locator("#problem")).to_be_hidden()
    say(page, "Refund order 77")
    outcomes(page, "queued", "duplicate")

    for count in (2, 3):
        say(page, "Refund 2 items of order 77")
        replies(page, *["I can refund order 77"] * count)
    for button in (".primary >> nth=0", ".primary >> nth=1", "button >> nth=5"):
        page.click(f".choices {button}")
    earlier = ["Order 77 was refunded earlier"] * 2
    replies(page, *["I can refund"] * 3, "Order 77 is refunded", *earlier)
    expect(page.locator("#refunds")).to_have_text("1")


def test_the_page_keeps_its_mode_focus_and_scroll_and_cuts_no_text(page, demo):
    page.set_viewport_size({"width": 1280, "height": 500})
    page.goto(demo.start())
    page.check("[value=parallel]")
    page.reload()
    expect(page.locator("[value=parallel]")).to_be_checked()
    say(page, "x" * 2001)
    expect(page.locator("#problem")).to_contain_text("This has 2,001")
    expect(page.locator("#text")).to_have_value("x" * 2001)
    say(page, "Refund order 1, to bob@example.com " + "please " * 200)
    replies(page, "I can refund")
    say(page, "Remind me in 2 seconds")
    replies(page, "I can refund", "I will remind")
    page.focus(".choices .primary")
    page.evaluate("document.querySelector('#lines').scrollTop = 0")
    replies(page, "I can refund", "I will remind", "Here is")
    expect(page.locator(".choices .primary")).to_be_focused()
    assert page.evaluate("document.querySelector('#lines').scrollTop") == 0


def test_a_real_models_tool_waits_for_its_approval_through_a_restart(page, demo, model):
    pytest.importorskip("pydantic_ai")
    variables = model.environment | {"AGENT_MODEL": "openai-responses:gpt-5.2"}
    model.script += [529, calls("refund", order=42), says("It is paid.")]
    page.goto(demo.start(**variables))
    say(page, "Refund order 42")
    replies(page, "May I run refund")
    demo.crash()
    demo.start(**variables)
    page.click(".choices .primary")
    replies(page, "May I run", "It is paid")
    expect(page.locator("#refunds")).to_have_text("1")
    assert len(model.requests) == 3


def test_a_burst_under_each_mode(page, demo):
    page.goto(demo.start(THINKING_SECONDS="2"))
    one_answer = ["Noted: “One Two Three Four”"]
    for mode, expected in [
        ("drop", ["Noted: “One”"]),
        ("parallel", ["Noted"] * 4),
        ("interrupt", one_answer),
        ("serial", one_answer),
    ]:
        page.check(f"[value={mode}]")
        outcomes(page)
        page.click("#burst")
        outcomes(page, "queued", *["dropped" if mode == "drop" else "queued"] * 3)
        replies(page, *expected)


def test_a_model_that_recovers_a_stop_and_a_reminder(page, demo):
    page.goto(demo.start(THINKING_SECONDS="0.5"))
    page.click("#burst")
    replies(page, "Noted")
    page.click("#overload")
    replies(page, "Noted", "I was, but attempt 3")
    say(page, "Think slowly")
    demo.wait_for(running=1)
    page.click("#stop")
    notes = [re.compile(f"^{each}") for each in ("Attempt 1 failed", "Attempt 2 failed", "Stopped")]
    expect(page.locator(".note")).to_have_text(notes)
    say(page, "Remind me in 5 seconds")
    replies(page, "Noted", "I was", "I will remind", "Here is your reminder")
    shoot(page, "burst")


def test_an_operator_finds_out_why_a_conversation_is_silent(page, demo):
    site = demo.start()
    page.goto(site)
    say(page, "Refund order 42")
    replies(page, "I can refund")
    demo.wait_for(running=0)
    demo.crash()
    demo.start(THINKING_SECONDS="600")
    say(page, "Are you still there?")
    demo.wait_for(running=1)
    say(page, "Hello?")
    expect(page.locator("#lines .outcome.queued")).to_have_count(3)

    log_in(page, demo)
    expect(page.locator("#content")).to_contain_text("support")
    at_both_widths(page, "overview")
    for name in ("transcriptentry", "action", "turn", "conversation", "lock"):
        page.goto(f"{site}admin/chat_state/{name}/")
        at_both_widths(page, name)
    page.locator("#leases a").first.click()
    expect(page.locator("#content")).to_contain_text("A turn is running")
    at_both_widths(page, "admin")
    page.get_by_role("link", name="Release").click()
    shoot(page, "confirm")
    page.get_by_role("button", name="sure").click()
    expect(page.locator(".messagelist").first).to_contain_text("1 done")
    demo.crash()
    demo.start()
    demo.wait_for(running=0, waiting=0, stalled_leases=0)

    page.emulate_media(color_scheme="dark")
    page.goto(f"{site}admin/chat_state/transcriptentry/")
    page.fill("#filter-role", "assistant")
    page.keyboard.press("Enter")
    expect(page.locator("#result_list tbody tr")).to_have_count(3)
    page.locator(".field-user a").first.click()
    expect(page.locator(".chat-state-chat .entry")).to_have_count(6)
    at_both_widths(page, "history")


OUTAGE = """
from contextlib import suppress
from chat_state import Channel, Message, StoreConfig
from chat_state.runtime.registry import channels

del channels["support"]
down = Channel("support", store=StoreConfig(concurrency="serial"))
def fail(thread, message):
    raise ConnectionError("529: the model is overloaded")
down.on_message(fail)
for n in range(120):
    where = {"conversation": f"web:serial:{n % 40:016}", "actor": "U1", "is_mention": True}
    with suppress(ConnectionError):
        down.dispatch(Message(id=n, text=n * "." + "?", **where))
"""


def test_an_operator_retries_several_pages_of_failures_in_order(page, demo):
    demo.manage("shell", "-c", OUTAGE)
    page.goto(site := demo.start(THINKING_SECONDS="0"))
    log_in(page, demo)
    page.get_by_role("link", name="See them").click()
    page.fill("#searchbar", "overloaded 529")
    page.keyboard.press("Enter")
    page.wait_for_url("**overloaded*")
    expect(page.locator("#all-failed")).to_contain_text("120")
    at_both_widths(page, "failed")
    page.get_by_role("link", name="Retry all").click()
    at_both_widths(page, "retry")
    page.get_by_role("button", name="sure").click()
    expect(page.locator("#searchbar")).to_have_value("overloaded 529")
    page.get_by_role("link", name="Follow its progress").click()
    expect(page.locator("#batch")).to_contain_text(re.compile(r"Finished\s*120"), timeout=90_000)
    at_both_widths(page, "batch")
    answers = defaultdict(list)
    for line in json.loads(demo.manage("dumpdata", "support.Line")):
        if line["fields"]["kind"] == "bot":
            answers[line["fields"]["conversation"]].append(line["fields"]["text"].count("."))
    assert sorted(answers.values()) == [[n, n + 40, n + 80] for n in range(40)]
    page.goto(f"{site}admin/chat_state/turn/?status=failed")
    expect(page.locator("#all-failed")).to_have_count(0)


def test_the_demo_under_make_stack(page, example, children):
    pytest.importorskip("celery")
    with sites.need(Postgres)() as postgres, sites.need(Redis)() as redis:
        env, _ = example(DATABASE_URL=postgres.url, CELERY_BROKER_URL=redis.url)
        port = free_port()
        # With -o, make leaves the environment that is running these tests as it is.
        make = ["make", "stack", f"PORT={port}", f"VENV={sys.prefix}", "-o", f"{sys.prefix}/.test"]
        run = "import os, sys; os.execvp('make', sys.argv[1:])"
        children.start("-c", run, *make, env=env | {"C_FORCE_ROOT": "1"})
        page.goto(sites.wait_for_site(f"http://127.0.0.1:{port}/"))
        say(page, "Refund order 77")
        page.click(".choices .primary")
        replies(page, "I can refund", "Order 77 is refunded")
        say(page, "Remind me in 1 second")
        replies(page, "I can refund", "Order 77", "I will remind", "Here is your reminder")
        expect(page.locator("#refunds")).to_have_text("1")
