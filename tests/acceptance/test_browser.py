"""The demo's chat page and the admin, in Chromium. SCREENSHOTS names a folder for pictures."""

import json
import re
import sys
from collections import defaultdict
from contextlib import suppress
from subprocess import CalledProcessError

import pytest

from chat_state.testing.helpers import wait_until
from tests.browser.pages import expect, lose_the_answer, say
from tests.support import sites
from tests.support.chromium import chromium, new_context, shoot
from tests.support.models import calls, says
from tests.support.servers import Postgres, Redis, free_port

ERASE_ALL_CHATS = """
from chat_state.runtime.registry import channels
for channel in channels.values():
    for key in list(channel.conversations()):
        channel.erase_conversation(key)
"""


@pytest.fixture
def page():
    with chromium() as browser, new_context(browser) as context:
        yield context.new_page()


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


def make(children, target, port, env):
    """With -o, make leaves the environment that is running these tests as it is."""
    ready = [word for name in ("demo", "test") for word in ("-o", f"{sys.prefix}/.{name}")]
    run = "import os, sys; os.execvp('make', sys.argv[1:])"
    children.start("-c", run, "make", target, f"PORT={port}", f"VENV={sys.prefix}", *ready, env=env)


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
    expect(page.locator("#log b")).to_have_text(list(expected)[::-1])


def replies(page, *beginnings):
    expect(page.locator(".chat-bot[aria-busy=false] .chat-text")).to_have_text(
        [re.compile(f"^{each}") for each in beginnings]
    )


def draft(page):
    return page.locator("[aria-busy=true] .chat-text")


def test_a_refund_is_paid_once_whatever_becomes_of_the_server(page, demo):
    page.goto(demo.start())
    say(page, "Hello")
    expect(page.locator(".chat-text table")).to_contain_text("take my time")
    say(page, "Refund 2 items of order 112-4455 for $20, and remind me in 1 second")
    replies(page, "Hello", "May I go ahead with refund .order: 112-4455", "Here is your reminder")
    page.click("#twice")
    outcomes(page, "queued", "queued", "queued", "duplicate")
    replies(page, "Hello", "May I", "Here", "You said")
    demo.crash()
    page.get_by_role("button", name="Approve").press("Enter")
    say(page, "<b>*x*</b> ![a](http://127.0.0.1:1/a) [b](javascript:1)")
    expect(page.locator(".chat-status")).to_contain_text("No connection")
    demo.start()
    page.reload()  # What was not confirmed is sent now.
    replies(page, "Hello", "May I", "Here", "You said", "Order 112-4455 is refunded", "You said")
    expect(page.locator("#refunds")).to_have_text("112-4455")
    expect(page.locator(".chat-after .chat-note")).to_have_text("Decided: Approve")
    expect(page.locator(".chat-user").last).to_contain_text("<b>*x*</b>")
    assert page.locator("chat-state :is(b, img, a[href^=javascript])").count() == 0
    say(page, "Refund order 112-4455")
    page.get_by_role("button", name="Approve").click()
    expect(page.locator(".chat-bot").last).to_contain_text("was refunded earlier")
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 390, "height": 800})
    assert fits(page)
    shoot(page, "chat-phone")


@pytest.mark.volume
def test_a_card_a_source_and_a_file_that_is_asked_about_later(page, demo):
    page.set_viewport_size({"width": 1280, "height": 800})
    page.goto(demo.start())
    file = {"name": "orders.csv", "mimeType": "application/vnd.ms-excel"}
    content = "Name;Straße\r\nJürgen Müller;Hauptstraße 5\r\n".encode("cp1252")
    page.locator("[type=file]").set_input_files(file | {"buffer": content})
    say(page, "Here")
    replies(page, "orders.csv has 2 lines")
    page.get_by_role("button", name="Track order 42").click()
    replies(page, "orders.csv", "Order 42 arrives today")
    page.get_by_role("button", name="What was in my file?").click()
    replies(page, "orders.csv", "Order 42", "orders.csv has 2 lines")
    page.reload()
    expect(page.locator(".chat-bot").last).to_contain_text("Jürgen Müller;Hauptstraße 5")
    expect(page.get_by_role("progressbar")).to_have_attribute("value", "4")
    expect(page.get_by_role("link", name="How we ship")).to_have_attribute("href", "/shipping/")
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 800})
        page.locator("#payout").click()
        for part in ("#log", ".chat-form"):
            expect(page.locator(part)).to_be_in_viewport(ratio=1)
        shoot(page, f"assistant-{width}")


@pytest.mark.volume
def test_a_message_whose_answer_is_lost_is_answered_once(page, demo):
    page.goto(demo.start())
    page.route("**/send", lose_the_answer, times=1)
    say(page, "Once")
    outcomes(page, "duplicate")
    say(page, "Once")
    replies(page, "You said", "You said")
    say(page, "x" * 100_001)
    expect(page.locator(".chat-problem")).to_contain_text("at most 100,000")
    expect(page.locator("textarea")).to_have_value("x" * 100_001)
    page.set_input_files("[type=file]", {"name": "a.zip", "mimeType": "", "buffer": b"PK"})
    say(page, "")
    expect(page.locator(".chat-file")).to_have_text("a.zip")
    page.context.clear_cookies(name="sessionid")
    expect(page.locator(".chat-user, #log li")).to_have_count(0)
    say(page, "As another visitor")
    replies(page, "You said .As another")
    page.context.add_cookies([{"name": "sessionid", "value": "a" * 32, "url": page.url}])
    expect(page.locator(".chat-user")).to_have_count(0)
    say(page, "With a session that the server has lost")
    replies(page, "You said .With a session")


@pytest.mark.volume
def test_an_answer_outlives_a_reload_and_a_kill_and_ends_at_a_stop(page, example, children):
    env, port = example(THINKING_SECONDS="0.5")[0], free_port()
    make(children, "demo", port, env)
    page.goto(site := sites.wait_for_site(f"http://127.0.0.1:{port}/"))
    page.click("#story")
    expect(draft(page)).to_contain_text("Monday")
    page.reload()
    expect(draft(page)).to_contain_text("Tuesday")
    (other := page.context.new_page()).goto(site)
    other.get_by_role("button", name="Tell me a long story").click()
    other.get_by_role("button", name="Stop", exact=True).click()
    for tab in (page, other):
        expect(tab.locator(".chat-after .chat-note")).to_have_text("Stopped.")
    assert page.inner_text(".chat-items") == other.inner_text(".chat-items")
    page.click("#kill")
    outcomes(page, "queued", "killed", "rerun")
    replies(page, "The parcel", "The parcel.*Monday.*The end")
    assert page.inner_text(".chat-bot >> nth=1").count("Monday") == 1


@pytest.mark.volume
def test_a_real_models_tool_waits_for_its_approval_through_a_restart(page, demo, model):
    variables = model.environment | {"AGENT_MODEL": "openai-responses:gpt-5.2"}
    model.script += [529, calls("refund", order="42"), says("It is paid.")]
    page.goto(demo.start(**variables))
    say(page, "Refund order 42")
    replies(page, "May I go ahead with refund")
    demo.wait_for(running=0), demo.crash(), demo.start(**variables)
    page.get_by_role("button", name="Approve").click()
    replies(page, "May I go ahead", "It is paid")
    expect(page.locator("#refunds")).to_have_text("42")
    assert len(model.requests) == 3


@pytest.mark.volume
def test_a_burst_under_each_mode_and_a_model_that_recovers(page, demo):
    site = demo.start(THINKING_SECONDS="0.8")
    for mode, expected in [
        ("drop", ["One"]),
        ("parallel", ["One", ".*Two", ".*Three"]),
        ("interrupt", ["One. and .Two. and .Three"]),
        ("serial", ["One", "Two. and .Three"]),
    ]:
        page.goto(f"{site}?mode={mode}")
        page.click("#burst")
        outcomes(page, "queued", *["refused" if mode == "drop" else "queued"] * 2)
        replies(page, *(f"You said .{each}.\\. " for each in expected))
        assert page.get_by_text("interrupted the first").count() == (mode == "interrupt")
    page.click("#overload")
    expect(page.locator(".chat-status")).to_contain_text("A service is unavailable")
    replies(page, "You", "You", "I was, but attempt 3")
    page.get_by_role("button", name="Refund order 42").click()
    page.get_by_role("button", name="Approve").focus()
    page.evaluate("document.querySelector('chat-state').send('Hello')")
    replies(page, "You", "You", "I was", "May I", "Hello")
    expect(page.get_by_role("button", name="Approve")).to_be_focused()
    shoot(page, "chat")
    page.get_by_role("button", name="Approve").click()
    expect(page.locator("#refunds")).to_have_text("42")
    page.click("#payout")
    expect(page.get_by_role("group", name="Messages")).to_contain_text("42 has been paid out.")


@pytest.mark.volume
def test_an_operator_finds_out_why_a_conversation_is_silent(page, demo):
    site = demo.start()
    page.goto(site)
    say(page, "Refund order 42")
    replies(page, "May I go ahead")
    demo.wait_for(running=0)
    demo.crash()
    demo.start(THINKING_SECONDS="600")
    say(page, "Are you still there?")
    demo.wait_for(running=1)
    say(page, "Hello?")
    outcomes(page, "queued", "queued", "queued")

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
    page.locator("#result_list td:nth-child(2) a").first.click()
    expect(page.locator(".chat-state-chat .entry")).to_have_count(6)  # A call is with its result.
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
    where = {"conversation": f"web:U1:{n % 40}", "actor": "U1", "is_mention": True}
    with suppress(ConnectionError):
        down.dispatch(Message(id=n, text=n * "+" + "?", **where))
"""


@pytest.mark.volume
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
    expect(page.locator("#batch")).to_contain_text(re.compile(r"Finished\D*120"), timeout=90_000)
    at_both_widths(page, "batch")
    answers = defaultdict(list)
    for entry in json.loads(demo.manage("export_chat_user", "web:U1"))["channels"][0][
        "transcripts"
    ]:
        if entry["role"] == "assistant":
            answers[entry["conversation"]].append(entry["text"].count("+"))
    assert sorted(answers.values()) == [[n, n + 40, n + 80] for n in range(40)]
    page.goto(f"{site}admin/chat_state/turn/?status=failed")
    expect(page.locator("#all-failed")).to_have_count(0)


@pytest.mark.volume
def test_the_demo_under_make_stack(page, example, children):
    pytest.importorskip("celery")
    with sites.need(Postgres)() as postgres, sites.need(Redis)() as redis:
        env, _ = example(DATABASE_URL=postgres.url, CELERY_BROKER_URL=redis.url)
        port = free_port()
        make(children, "stack", port, env | {"C_FORCE_ROOT": "1"})
        page.goto(sites.wait_for_site(f"http://127.0.0.1:{port}/"))
        say(page, "Refund order 77")
        page.get_by_role("button", name="Approve").click()
        replies(page, "May I go ahead", "Order 77 is refunded")
        say(page, "Remind me in 1 second")
        replies(page, "May I go ahead", "Order 77", "I will remind", "Here is your reminder")
        expect(page.locator("#refunds")).to_have_text("77")


def ask_for_a_person(page, demo):
    """Start the demo, ask for staff on ``page``, and return a second tab that shows the Inbox."""
    page.goto(address := demo.start())
    say(page, "I want a person")
    replies(page, "I have asked a colleague")
    (inbox := page.context.new_page()).goto(address)
    log_in(inbox, demo)
    inbox.goto(f"{address}admin/chat_state/inbox/")
    return inbox


def test_a_person_takes_over_in_the_inbox_through_a_crash(page, demo):
    inbox = ask_for_a_person(page, demo)
    expect(inbox).to_have_title(re.compile(r"\(1\)"))
    at_both_widths(inbox, "inbox")
    inbox.get_by_role("link", name="The customer has asked").click()
    say(page, "Tell me a story")
    expect(draft(page)).to_contain_text("It left the shop")
    box = inbox.get_by_label("Your reply")
    box.fill("Hello, <b>I</b> am here."), box.press("Enter")
    replies(page, "I have asked", "The parcel", "Hello, <b>I</b> am here.")
    expect(page.locator(".chat-staff .chat-speaker")).to_have_text("Staff")
    expect(page.locator(".chat-status")).to_have_text("You are talking to a person.")
    expect(box).to_have_value("")
    box.press_sequentially("half a thought")
    demo.crash(), demo.start(), say(page, "Thank you")
    expect(inbox.locator(".entry.user").last).to_contain_text("Thank you")
    expect(box).to_have_value("half a thought")
    expect(inbox.locator("#inbox-offline")).to_be_hidden()
    inbox.emulate_media(color_scheme="dark")
    at_both_widths(inbox, "inbox-chat"), shoot(page, "chat-with-staff")
    inbox.get_by_role("button", name="Hand back").click()
    expect(inbox.locator("#content")).to_contain_text("Nobody is waiting")
    say(page, "Hello")
    replies(page, "I have asked", "The parcel", "Hello, <b>", "You said")


def test_the_inbox_loses_no_key_and_names_what_it_decides(page, demo):
    page.goto(address := demo.start())
    say(page, "Refund order 5")
    expect(page.get_by_role("button", name="Approve")).to_be_visible()
    (inbox := page.context.new_page()).goto(address)
    log_in(inbox, demo)
    say(page, "I want a person")
    inbox.goto(f"{address}admin/chat_state/inbox/")
    inbox.get_by_role("link", name="The customer has asked").click()
    box, sent = inbox.get_by_label("Your reply"), inbox.locator(".entry.operator .text")
    for key in ("a", "Shift+Enter", "b", "Enter", "c", "Enter", "c", "Enter", "Enter", "d"):
        box.press(key)
    expect(sent).to_have_text(["a\nb", "c", "c"]), expect(box).to_have_value("d")

    inbox.route("**/reply/**", lose_the_answer, times=1)
    box.press("Enter"), expect(sent).to_have_count(4), expect(box).to_have_value("d")
    inbox.route("**/reply/**", lambda route: route.abort(), times=2)
    box.press("End"), box.press("Shift+Enter"), box.press("e"), box.press("Enter")
    expect(box).to_have_value("d\ne"), box.press("Enter")
    expect(sent).to_have_text(["a\nb", "c", "c", "d", "e"])

    # The page is reloaded while the first of three replies is posted, and has had no answer.
    posted = []
    inbox.route("**/reply/**", lambda route: posted.append(route.fetch()), times=1)
    for key in ("f", "Enter", "f", "Enter", "g", "Enter", "h"):
        box.press(key)
    wait_until(lambda: box.input_value() and posted), inbox.reload()
    expect(box).to_have_value("f\nf\ng\nh"), box.press("Enter")
    expect(sent).to_have_text(["a\nb", *"ccdeffgh"])

    # A reply has been posted when its page is left. Back brings it back, and lines go around it.
    inbox.route("**/reply/**", lambda route: posted.append(route.fetch()), times=1)
    box.fill("i"), box.press("Enter"), wait_until(lambda: box.input_value() or posted[1:])
    inbox.goto(f"{address}admin/"), inbox.go_back()
    expect(box).to_have_value("i"), box.fill("j\ni \nk"), box.press("Enter")
    expect(sent).to_have_text(["a\nb", *"ccdeffghijk"])

    # Once a returned reply has been deleted, the same words are a new one.
    inbox.route("**/reply/**", lose_the_answer, times=1)
    box.fill("l"), box.press("Enter")
    expect(sent).to_have_count(13), expect(box).to_have_value("l")
    box.fill(" "), box.press("Enter"), expect(box).to_have_value("")
    box.fill("l"), box.press("Enter")
    expect(sent).to_have_text(["a\nb", *"ccdeffghijkll"])

    def accept_the_second(dialog):
        asked.append(dialog.message)
        dialog.accept() if len(asked) == 2 else dialog.dismiss()

    asked = []
    inbox.on("dialog", accept_the_second)
    for _ in range(2):
        inbox.get_by_role("button", name="Approve").click()
    expect(inbox.locator("#inbox-messages")).to_have_text("You have decided: approve")
    assert asked == ["Approve: May I go ahead with refund (order: 5)?"] * 2
    inbox.set_viewport_size({"width": 375, "height": 667}), inbox.reload()
    expect(inbox.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)

    inbox.context.clear_cookies(), box.fill("kept"), box.press("Enter")
    expect(inbox.locator("#inbox-offline")).to_be_visible(), expect(box).to_have_value("kept")
    page.goto(address), log_in(page, demo), page.goto(address)
    expect(inbox.locator("#inbox-offline")).to_be_hidden(), box.press("Enter")
    expect(sent.last).to_have_text("kept")


def test_an_inbox_draft_is_its_writers_alone_and_goes_with_its_chat(page, demo):
    def shell(code):
        demo.manage("shell", "-c", code)

    inbox = ask_for_a_person(page, demo)
    inbox.get_by_role("link", name="The customer has asked").click()
    (box := inbox.get_by_label("Your reply")).fill("About your order")
    inbox.reload(), expect(box).to_have_value("About your order")
    own_cookies = inbox.context.cookies()
    shell("User.objects.create_superuser('other', password='secret')")
    inbox.context.clear_cookies(), inbox.reload()
    inbox.fill("#id_username", "other"), inbox.fill("#id_password", "secret")
    inbox.keyboard.press("Enter"), expect(box).to_be_focused(), expect(box).to_have_value("")
    inbox.context.add_cookies(own_cookies), inbox.reload()
    expect(box).to_have_value("About your order")

    shell(ERASE_ALL_CHATS)
    expect(box).to_have_count(0)
    assert "About your order" not in inbox.evaluate("JSON.stringify(sessionStorage)")
