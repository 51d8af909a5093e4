"""The widget on a computer that two people share."""

import pytest

from tests.browser.pages import count_stored, expect, go_offline, say, until

SECRET_FILE = {"name": "secret.txt", "mimeType": "text/plain", "buffer": b"secret"}
# Playwright's tabs are always visible.
SET_HIDDEN = """(value) => {
  Object.defineProperty(document, "hidden", { value, configurable: true });
  document.dispatchEvent(new Event("visibilitychange"));
}"""

SEND_IN_EACH = """async (text) => {
  await customElements.whenDefined("chat-state");
  document.querySelectorAll("chat-state").forEach((chat) => chat.send(text));
}"""


def leave_secrets(computer, path="widget"):
    """A chat, an unsent message with a file, and a draft with another."""
    page = computer.open(path)
    say(page, "A secret")
    expect(page.locator(".chat-bot")).to_contain_text("Heard A secret")
    page.evaluate("""() => {
      const plainFetch = fetch;
      window.fetch = (url, init) =>
        init.method === "POST" && !window.mayPost ? Promise.reject() : plainFetch(url, init);
    }""")  # Unlike a route of Playwright's, it ends with the page.
    page.set_input_files("[type=file]", SECRET_FILE)
    say(page, "An unsent secret")
    page.set_input_files("[type=file]", SECRET_FILE)
    page.get_by_role("textbox").press_sequentially("A secret draft")
    until(page, lambda: count_stored(page) == 4)
    return page


def assert_forgotten(page):
    until(page, lambda: "secret" not in page.content())
    page.get_by_role("textbox").press("Control+z")
    expect(page.get_by_role("textbox")).to_have_value("")
    until(page, lambda: count_stored(page) == 0)


def assert_bob_starts_afresh(page, computer):
    assert_forgotten(page)
    page.evaluate("window.mayPost = true")
    say(page, "Bob's")
    expect(page.locator(".chat-text")).to_have_text(["Bob's", "Heard Bob's"])
    assert computer.handled(computer.ann) == [["A secret"]]
    assert computer.handled(computer.bob) == [["Bob's"]]


def test_open_tabs_forget_a_user_who_signs_out(computer):
    page, other = leave_secrets(computer), computer.open("widget?chat=other")
    other.get_by_role("textbox").fill("Another secret")
    computer.sign_in(None)
    for tab in (page, other):
        expect(tab.locator(".chat-status")).to_have_text("Sign in to chat.")
        assert_forgotten(tab)
    say(other, "Nobody's")
    expect(other.get_by_role("alert")).to_have_text("Not sent. Sign in to chat.")
    expect(other.get_by_role("textbox")).to_have_value("Nobody's")
    computer.sign_in(computer.bob)
    for tab in (page, other):
        expect(tab.locator(".chat-problem")).to_be_empty()
    assert_bob_starts_afresh(page, computer)


@pytest.mark.parametrize("server", ["asgi"])
def test_a_hidden_tab_shows_nothing_until_it_knows_its_user(computer):
    page = leave_secrets(computer)
    page.evaluate(SET_HIDDEN, True), page.evaluate(SET_HIDDEN, False)
    expect(page.get_by_text("An unsent secret")).to_be_visible()

    page.evaluate(SET_HIDDEN, True)
    computer.sign_in(computer.bob)
    tried = go_offline(page)
    page.evaluate(SET_HIDDEN, False)
    until(page, lambda: tried)
    assert "secret" not in page.inner_text("chat-state")
    expect(page.get_by_role("textbox")).to_have_css("color", "rgba(0, 0, 0, 0)")
    page.unroute_all()
    assert_bob_starts_afresh(page, computer)


@pytest.mark.parametrize("cache", ["bfcache", "http", "none"])
@pytest.mark.quick_for(["bfcache"], ["http"])
def test_back_shows_the_next_user_nothing(computer, cache):
    page = leave_secrets(computer)
    page.evaluate("""addEventListener("pageshow", () => (window.seen = document.body.innerText))""")
    if cache == "http":  # Chromium heeds Vary: Cookie on Back, but not every cache does.
        anns = computer.context.request.get(page.url).text()
        page.route("**/widget", lambda route: route.fulfill(body=anns, content_type="text/html"))
    if cache != "bfcache":  # A page that has opened another is not kept in the bfcache.
        page.evaluate("void open('/')")
    page.goto(computer.url)
    computer.sign_in(computer.bob)
    page.go_back(wait_until="commit")
    until(page, lambda: page.evaluate("document.title") == "Chat")
    seen = page.evaluate("window.seen")
    assert (seen is not None, "secret" in (seen or "")) == (cache == "bfcache", False)
    assert_bob_starts_afresh(page, computer)


@pytest.mark.parametrize("then", ["post", "reload"])
@pytest.mark.quick_for(["post"])
def test_an_unsent_message_is_never_posted_as_the_next_user(computer, then):
    page = leave_secrets(computer)
    tried = go_offline(page, "**/events?*")
    until(page, lambda: tried)
    computer.sign_in(computer.bob)
    page.evaluate("window.mayPost = true") if then == "post" else page.reload()
    if then == "post":
        assert_forgotten(page)
    page.unroute_all()
    assert_bob_starts_afresh(page, computer)


@pytest.mark.parametrize("server", ["asgi", "wsgi"])
@pytest.mark.quick_for(["asgi"])
def test_the_same_user_signs_in_again_and_keeps_everything(computer):
    page = leave_secrets(computer)
    computer.sign_in(computer.ann)  # That changes the CSRF token.
    page.evaluate("window.mayPost = true")
    expect(page.locator(".chat-bot").last).to_contain_text("Heard An unsent secret")
    page.get_by_role("textbox").press("Enter")
    expect(page.locator(".chat-bot")).to_have_count(3)
    expected = [["A secret"], ["An unsent secret", 6], ["A secret draft", 6]]
    assert computer.handled(computer.ann) == expected
    until(page, lambda: count_stored(page) == 0)


def test_a_read_that_crosses_the_same_users_sign_in_loses_no_draft(computer):
    page = leave_secrets(computer)
    refusal = {"status": 403, "json": {"error": "Sign in to chat.", "code": "signed_out"}}
    with page.expect_response(lambda response: response.status == 403):
        page.route("**/events?*", lambda route: route.fulfill(**refusal), times=1)
        page.evaluate(SET_HIDDEN, True), page.evaluate(SET_HIDDEN, False)
    expect(page.locator(".chat-bot")).to_be_visible()
    page.evaluate("window.mayPost = true")
    expect(page.locator(".chat-bot").last).to_contain_text("Heard An unsent secret")
    expect(page.get_by_role("textbox")).to_have_value("A secret draft")


def test_a_page_says_who_its_user_was_when_it_asks_who_is_signed_in(computer):
    """Under a new SECRET_KEY, the server would otherwise give the same user another name."""
    page = leave_secrets(computer)
    refusal = {"status": 403, "json": {"error": "Sign in to chat.", "code": "signed_out"}}
    with page.expect_response("**/session") as asked:
        page.route("**/events?*", lambda route: route.fulfill(**refusal), times=1)
        page.evaluate(SET_HIDDEN, True), page.evaluate(SET_HIDDEN, False)
    assert asked.value.request.headers["x-chat-user"] == asked.value.json()["user"]


def test_a_page_that_does_not_know_its_user_queues_nothing(computer):
    page = computer.context.new_page()
    go_offline(page)
    page.goto(f"{computer.url}widget?no_request")
    say(page, "Whose?")
    expect(page.get_by_role("alert")).to_have_text("Not sent.")
    expect(page.get_by_role("textbox")).to_have_value("Whose?")
    page.unroute_all()
    page.get_by_role("textbox").press("Enter")
    expect(page.locator(".chat-text")).to_have_text(["Whose?", "Heard Whose?"])


@pytest.mark.parametrize("then", ["typing", "a sign-in"])
def test_an_open_tab_begins_no_session_that_could_replace_a_sign_ins(computer, then):
    page = leave_secrets(computer, "widget?visitors&chat=one")
    computer.sign_in(None)
    assert_forgotten(page)
    for _ in range(2):
        with page.expect_response("**/visitors/**") as asked:
            pass
        assert "sessionid" not in (asked.value.header_value("Set-Cookie") or "")
    assert "sessionid" not in [cookie["name"] for cookie in computer.context.cookies()]
    expect(page.locator(".chat-status")).to_have_text("")

    if then == "typing":
        page.get_by_role("textbox").press_sequentially("Hello")
        until(page, lambda: "Hello" in page.evaluate("JSON.stringify(sessionStorage)"))
        page.reload(), expect(page.get_by_role("textbox")).to_have_value("Hello")
        page.get_by_role("textbox").press("Enter")
    else:
        computer.sign_in(computer.bob)
        say(computer.open("widget?visitors&chat=one"), "Hello")
    expect(page.locator(".chat-text")).to_have_text(["Hello", "Heard Hello"])


def test_a_box_that_is_cleared_in_mid_sentence_says_so_and_takes_no_more_keys(computer):
    page = computer.open("widget?visitors")
    say(page, "Hello"), expect(page.locator(".chat-bot")).to_be_visible()
    page.keyboard.type("Do not ")
    computer.context.clear_cookies(name="sessionid")
    expect(page.get_by_role("alert")).to_contain_text("Your session has ended")
    page.keyboard.type("cancel my order")
    expect(page.get_by_role("textbox")).to_have_value("")
    say(page, "Do not cancel")
    expect(page.locator(".chat-text")).to_have_text(["Do not cancel", "Heard Do not cancel"])
    expect(page.locator(".chat-problem")).to_be_empty()


@pytest.mark.parametrize("server", ["asgi"])
def test_a_message_that_meets_an_ended_session_is_said_not_to_be_sent(computer):
    page = computer.open("widget?visitors")
    say(page, "Hello"), expect(page.locator(".chat-bot")).to_be_visible()
    expect(page.locator("chat-state")).to_have_attribute("data-state", "ended")
    tried = go_offline(page, "**/send")
    say(page, "Where is my parcel?"), until(page, lambda: tried)
    computer.context.clear_cookies(name="sessionid"), page.unroute_all()
    expect(page.get_by_role("alert")).to_contain_text("Your session has ended")
    assert "parcel" not in page.content()


def after_the_session(computer, path):
    """A visitor's page, whose widgets have all noticed that the session has ended."""
    page = computer.open(path)
    page.evaluate(SEND_IN_EACH, "Hello")
    expect(page.locator(".chat-bot")).to_have_count(page.locator("chat-state").count())
    computer.context.clear_cookies(name="sessionid")
    expect(page.locator(".chat-bot")).to_have_count(0)
    return page


def test_a_new_visitor_keeps_the_open_chat_and_the_word_on_files_that_were_left_out(computer):
    page = after_the_session(computer, "widget?visitors")
    page.evaluate("document.querySelector('chat-state').open('order-42')")
    page.set_input_files("[type=file]", [SECRET_FILE] * 30)
    until(page, lambda: page.evaluate("sessionStorage.length"))
    expect(page.get_by_role("alert")).to_contain_text("may have")
    assert page.evaluate("document.querySelector('chat-state').chat") == "order-42"


def test_the_servers_first_answer_keeps_the_alert_about_files(computer):
    page, held = computer.context.new_page(), []
    page.route("**/chat/**", lambda route: held.append(route))  # noqa: PLW0108
    page.goto(f"{computer.url}widget")
    until(page, lambda: held)
    page.set_input_files("[type=file]", [SECRET_FILE] * 30)
    expect(page.get_by_role("alert")).to_contain_text("may have")
    page.unroute("**/chat/**")
    expect(page.locator("chat-state")).to_have_attribute("data-state", "ended")
    expect(page.get_by_role("alert")).to_contain_text("may have")


def test_two_widgets_that_send_at_once_make_one_visitor(computer):
    page = after_the_session(computer, "widget?visitors&chat=one&chat=two")
    page.evaluate(SEND_IN_EACH, "Again")
    expect(page.locator(".chat-text")).to_have_text(["Again", "Heard Again"] * 2)


def test_a_message_waits_for_one_request_however_many_keys_came_before_it(computer):
    page, begun = after_the_session(computer, "widget?visitors"), []

    def hold_the_first(route):
        if route.request.headers.get("x-chat-user") == "nobody":
            return route.continue_()
        begun.append(route)
        return route.continue_() if len(begun) > 1 else None

    page.route("**/session", hold_the_first)
    page.get_by_role("textbox").press_sequentially("Cancel it\n")
    until(page, lambda: begun), begun[0].continue_()
    expect(page.locator(".chat-text")).to_have_text(["Cancel it", "Heard Cancel it"])
    assert len(begun) == 1
