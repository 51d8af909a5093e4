"""The widget loses no message, whatever becomes of its request."""

import json

import pytest

from tests.browser.pages import count_stored, expect, go_offline, say, until
from tests.support.chromium import shoot

TOO_LONG = "x " * 50_001


def attach(page, name, size=2):
    file = {"name": name, "mimeType": "", "buffer": b"x" * size}
    page.locator("[type=file]").first.set_input_files(file)


def hold(page, pattern):
    held = []
    page.route(pattern, lambda route: held.append(route), times=1)  # noqa: PLW0108
    return held


def test_a_refused_message_keeps_its_text_and_files(computer):
    page = computer.open("widget")
    box, picked = page.get_by_role("textbox"), page.locator(".chat-picked")
    attach(page, "small"), attach(page, "other"), attach(page, "large", 20 * 2**20 + 1)
    expect(page.get_by_role("alert")).to_have_text("large is larger than 20 MiB.")
    expect(picked).to_have_text(["small", "other"])
    page.get_by_role("button", name="Remove other").click()

    held = hold(page, "**/send")
    say(page, TOO_LONG)
    box.fill("Newer")
    until(page, lambda: held), held[0].continue_()
    for _ in ("as it is refused", "after a reload"):
        expect(page.locator(".chat-refused")).to_contain_text("Not sent. A message has at most")
        expect(box).to_have_value("Newer")
        page.reload()
    page.get_by_role("button", name="Edit").click()
    expect(box).to_have_value(f"{TOO_LONG}\n\nNewer")
    say(page, "Shorter")
    expect(page.locator(".chat-text")).to_have_text(["Shorter", "Heard Shorter"])
    assert computer.handled(computer.ann) == [["Shorter", 2]]


@pytest.mark.volume
def test_a_refused_message_is_tried_again_or_discarded(computer):
    page = computer.open("widget")
    page.route("**/send", lambda route: route.fulfill(status=400, body="A proxy's page"), times=2)
    attach(page, "photo.png")
    page.get_by_role("textbox").fill("A draft")
    for text in ("One", "Two"):
        page.locator("chat-state").evaluate("(chat, text) => chat.send(text)", text)
    expect(page.locator(".chat-refused .chat-text")).to_have_text(["One", "Two"])
    shoot(page, "refused")
    page.get_by_role("button", name="Discard").first.click()
    page.get_by_role("button", name="Try again").click()
    expect(page.locator(".chat-text")).to_have_text(["Two", "Heard Two"])
    expect(page.get_by_role("textbox")).to_have_value("A draft")


@pytest.mark.parametrize("server", ["asgi"])
def test_reloads_before_the_routes_have_answered_lose_nothing(computer):
    page, other = computer.context.new_page(), computer.context.new_page()
    for tab, query in [(page, "chat=main&chat=side"), (other, "chat=main")]:
        go_offline(tab), tab.goto(f"{computer.url}widget?{query}")
    main, side = page.locator("chat-state").all()
    attach(main, "large", 6_000_000)  # sessionStorage has room for 5 MB.
    say(main, "One"), say(side, "Aside"), say(other, "Another tab")
    until(page, lambda: count_stored(page) == 3)
    page.reload(), other.reload()
    say(main, "Two")
    page.reload()
    page.unroute_all()
    expect(main.locator(".chat-bot .chat-text")).to_have_text(["Heard One", "Heard Two"])
    expect(side.locator(".chat-text")).to_have_text(["Aside", "Heard Aside"])
    other.unroute_all()
    expect(other.locator(".chat-bot")).to_have_count(3)
    expected = [["Another tab"], ["Aside"], ["One", 6_000_000], ["Two"]]
    assert sorted(computer.handled(computer.ann)) == expected


def test_a_file_that_the_browser_has_no_room_for_is_asked_for_again(computer):
    page = computer.open("widget")
    quota = {"origin": computer.url.rstrip("/"), "quotaSize": 1}
    computer.context.new_cdp_session(page).send("Storage.overrideQuotaForOrigin", quota)
    go_offline(page, "**/files")
    attach(page, "large", 6_000_000)
    say(page, "With a file"), say(page, "Plain")
    page.reload()
    page.unroute_all()
    expect(page.locator(".chat-text")).to_have_text(["Plain", "Heard Plain"])
    expect(page.get_by_role("alert")).to_have_text("large can no longer be read. Attach it again.")
    expect(page.get_by_role("textbox")).to_have_value("With a file")


@pytest.mark.volume
def test_it_works_where_the_browser_refuses_all_storage(computer):
    computer.context.add_init_script("""for (const name of ["sessionStorage", "indexedDB"])
      Object.defineProperty(window, name, { get() { throw new DOMException("Denied"); } });""")
    page = computer.open("widget")
    attach(page, "small"), say(page, "Hi")
    expect(page.locator(".chat-text")).to_have_text(["Hi", "Heard Hi"])
    assert computer.handled(computer.ann) == [["Hi", 2]]


def test_a_429_is_waited_out_and_holds_up_no_stop(computer):
    def limit(route):
        limited.append(route.request.url.partition("?")[0].rpartition("/")[2])
        route.fulfill(status=429, headers={"Retry-After": "600"}, json={"error": "Too many."})

    page, limited = computer.context.new_page(), []
    page.clock.install()
    page.route("**/events?*", limit, times=1)
    page.goto(f"{computer.url}widget")
    expect(page.locator(".chat-status")).to_contain_text("Too many requests")
    say(page, "Tell Story")
    expect(page.locator(".chat-bot")).to_contain_text("Story begins")
    page.route("**/send", limit)
    say(page, "Later")
    expect(page.locator(".chat-status")).to_contain_text("Too many requests")
    page.clock.run_for(60_000)
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".chat-note")).to_have_text("Stopped.")
    until(page, lambda: len(limited) > 2)
    assert limited == ["events", "send", "send"]  # The second follows the Stop.
    page.unroute_all()
    until(page, lambda: page.clock.fast_forward(600_000) or "Heard Later" in page.content())
    assert computer.handled(computer.ann) == [["Tell Story"], ["Later"]]


@pytest.mark.volume
def test_a_page_that_is_not_the_chats_answer_confirms_nothing(computer):
    page = computer.open("widget")
    page.route("**/send", lambda route: route.fulfill(body="Welcome to our Wi-Fi"), times=1)
    say(page, "Hi")
    expect(page.locator(".chat-text")).to_have_text(["Hi", "Heard Hi"])


@pytest.mark.volume
def test_reasoning_is_folded_and_stays_open_as_it_grows(computer):
    def add_reasoning(route):
        response = route.fetch()
        lines = [line for line in response.text().split("\n\n") if line.startswith("data: ")]
        views = [json.loads(line[6:]) | {"tag": ""} for line in lines]
        for view in views:
            view["changed"][-1]["reasoning"] = thoughts
        body = "".join(f"data: {json.dumps(view)}\n\n" for view in views)
        route.fulfill(response=response, body=body)

    page, thoughts = computer.open("widget"), "<b>Hm</b>"
    say(page, "Hi")
    expect(page.locator(".chat-bot")).to_contain_text("Heard Hi")
    expect(page.locator(".chat-reasoning")).to_have_count(0)
    page.route("**/events?*", add_reasoning), page.reload()
    expect(page.get_by_text("Reasoning")).to_be_visible()
    expect(page.get_by_text(thoughts)).to_be_hidden()
    page.get_by_text("Reasoning").click()
    thoughts += ", yes"
    expect(page.get_by_text(thoughts)).to_be_visible()
    shoot(page, "reasoning")
    page.unroute_all(behavior="ignoreErrors")


def test_a_shown_tool_is_folded_and_stays_open_as_the_answer_goes_on(computer):
    page = computer.open("widget")
    say(page, "Look up <b>é</b>")
    contents = page.locator(".chat-tool pre")
    expect(contents).to_have_text(['{"name": "<b>é</b>"}'])
    expect(contents).to_be_hidden()
    page.get_by_text("Running look_up").click()
    computer.site.tape.add("go on", computer.ann, "<b>é</b>")
    expect(page.locator(".chat-bot .chat-text")).to_have_text("It is sent")
    expect(contents).to_have_text(['{"name": "<b>é</b>"}', "<i>sent</i>"])
    expect(contents.last).to_be_visible()
    expect(page.locator(".chat-chip")).to_have_text(["Ran look_up", "Ran private"])
    shoot(page, "tool")


def test_the_status_names_a_server_error_and_an_outage(computer):
    page = computer.open("widget")
    page.route("**/send", lambda route: route.fulfill(status=500))
    say(page, "Outage")
    expect(page.locator(".chat-status")).to_have_text("The server has a problem. Trying again…")
    page.unroute_all()
    expect(page.locator(".chat-status")).to_have_text("A service is unavailable. Waiting for it…")
