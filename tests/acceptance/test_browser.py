"""The demo's chat page and the admin, in Chromium. SCREENSHOTS names a folder for pictures."""

import os
import re
import shutil

import pytest

from chat_state.testing.helpers import wait_until
from tests.support import sites
from tests.support.servers import free_port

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

        def crash(self):
            children.kill(self.server)

    return Demo()


def shoot(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png")


def say(page, text):
    page.fill("#text", text)
    page.keyboard.press("Enter")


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
    shoot(page, "chat")
    say(page, "<b>what did I say?</b>")
    expect(page.locator(".bot .bubble").last).to_contain_text("Refund order 42")
    assert page.locator("#lines b").count() == 0
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 390, "height": 800})
    shoot(page, "chat-phone")


def test_a_message_whose_server_is_killed_mid_turn_is_answered(page, demo):
    page.goto(demo.start(THINKING_SECONDS="600"))
    say(page, "Hello")
    wait_until(lambda: "1 running" in demo.manage("chat_state_status"))
    demo.crash()
    demo.start()
    replies(page, "Hello!")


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
    wait_until(lambda: "1 running" in demo.manage("chat_state_status"))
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
    wait_until(lambda: "0 running" in demo.manage("chat_state_status"))
    demo.crash()
    demo.start(THINKING_SECONDS="600")
    say(page, "Are you still there?")
    wait_until(lambda: "1 running" in demo.manage("chat_state_status"))
    say(page, "Hello?")
    expect(page.locator("#lines .outcome.queued")).to_have_count(3)

    page.get_by_role("link", name="Admin").click()
    page.fill("#id_username", "demo")
    page.fill("#id_password", demo.manage("demo_admin").split()[-1])
    page.keyboard.press("Enter")
    expect(page.locator("#content")).to_contain_text("support")
    shoot(page, "overview")
    for name in ("transcriptentry", "action", "turn", "conversation", "lock"):
        page.goto(f"{site}admin/chat_state/{name}/")
        shoot(page, name)
    page.locator("#leases a").first.click()
    expect(page.locator("#content")).to_contain_text("A turn is running")
    shoot(page, "admin")
    page.get_by_role("link", name="Release").click()
    shoot(page, "confirm")
    page.get_by_role("button", name="sure").click()
    expect(page.locator(".messagelist")).to_contain_text("1 done")
    demo.crash()
    demo.start()
    wait_until(lambda: "0 running, 0 waiting" in demo.manage("chat_state_status"))

    page.emulate_media(color_scheme="dark")
    page.goto(f"{site}admin/chat_state/transcriptentry/")
    page.fill("#filter-role", "assistant")
    page.keyboard.press("Enter")
    expect(page.locator("#result_list tbody tr")).to_have_count(3)
    page.locator(".field-user a").first.click()
    expect(page.locator(".chat-state-chat .entry")).to_have_count(6)
    shoot(page, "history")
