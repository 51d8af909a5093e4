"""The widget as a whole page: past chats, edits and thumbs."""

import pytest

from tests.browser.pages import count_stored, expect, go_offline, until
from tests.support.chromium import shoot


def press(where, name):
    where.get_by_role("button", name=name, exact=True).click()


def say(page, text):
    box = page.get_by_role("textbox", name="Message")
    box.fill(text)
    box.press("Enter")


def shown(page):
    return page.locator(".chat-items .chat-text")


def titles(page):
    return page.locator(".chat-title")


def row(page, title):
    (found := page.locator(".chat-chats li", has_text=title)).hover()
    return found


@pytest.fixture
def page(computer):
    """It has two chats, and the second is open."""
    page = computer.open("widget?list")
    for number, text in enumerate(["<b>First</b>", "Second"], 1):
        press(page, "New chat"), say(page, text)
        expect(shown(page)).to_have_text([text, f"Heard {text}"])
        expect(titles(page)).to_have_count(number)
    return page


@pytest.mark.parametrize("server", ["wsgi", "asgi"])
def test_chats_are_listed_opened_renamed_found_and_deleted(page):
    expect(titles(page)).to_have_text(["Second", "<b>First</b>"])
    page.get_by_role("textbox", name="Message").fill("A draft")
    press(page, "<b>First</b>")
    expect(page.get_by_role("textbox", name="Message")).to_have_value("")
    page.reload()
    expect(shown(page)).to_have_text(["<b>First</b>", "Heard <b>First</b>"])
    press(row(page, "First"), "Rename")
    page.get_by_role("textbox", name="Title").fill("Renamed")
    shoot(page, "rename")
    page.keyboard.press("Enter")
    expect(titles(page)).to_have_text(["Second", "Renamed"])
    page.get_by_role("searchbox").fill("heard FIRST")
    expect(titles(page)).to_have_text(["Renamed"])
    press(row(page, "Renamed"), "Delete"), press(page.get_by_role("form"), "Delete")
    expect(page.locator(".chat-list-status")).to_have_text("No chat has these words.")
    expect(shown(page)).to_have_count(0)
    page.get_by_role("searchbox").fill("")
    press(page, "Second")
    expect(page.get_by_role("textbox", name="Message")).to_have_value("A draft")


def test_an_unsent_message_goes_to_its_own_chat(page, computer):
    tried = go_offline(page, "**/send")
    say(page, "Late")
    until(page, lambda: tried)
    press(page, "<b>First</b>")
    page.unroute("**/send")
    until(page, lambda: ["Late"] in computer.handled(computer.ann))
    expect(shown(page)).to_have_text(["<b>First</b>", "Heard <b>First</b>"])
    press(page, "Second")
    expect(shown(page)).to_have_text(["Second", "Heard Second", "Late", "Heard Late"])


def test_edit_answer_again_copy_and_thumbs(page, computer):
    computer.context.grant_permissions(["clipboard-read", "clipboard-write"])
    say(page, "Third")
    expect(shown(page)).to_have_count(4)
    press(page.locator(".chat-user").first, "Change this message")
    page.get_by_role("textbox", name="The new text").fill("Changed")
    shoot(page, "edit")
    page.keyboard.press("Enter")
    expect(shown(page)).to_have_text(["Changed", "Heard Changed"])
    expect(titles(page).first).to_have_text("Changed")
    replaced = page.locator(".chat-bot").element_handle()
    press(page, "Answer again")
    replaced.wait_for_element_state("hidden")
    press(page.locator(".chat-bot"), "Copy")
    assert page.evaluate("navigator.clipboard.readText()") == "Heard Changed"
    assert computer.handled(computer.ann)[-2:] == [["Changed"], ["Changed"]]
    press(page, "Bad answer")
    page.get_by_role("textbox", name="What was wrong").fill("Too short")
    shoot(page, "comment")
    with page.expect_response(lambda answer: "Too short" in (answer.request.post_data or "")):
        press(page, "Add comment")
    page.reload()
    expect(page.get_by_role("button", name="Bad answer")).to_have_attribute("aria-pressed", "true")


def test_a_new_chat_keeps_its_draft_and_has_no_thumbs_in_mid_answer(page, computer):
    box = page.get_by_role("textbox", name="Message")
    press(page, "New chat"), box.fill("Tell it"), press(page, "Second"), press(page, "New chat")
    expect(box).to_have_value("Tell it")
    box.press("Enter")
    expect(shown(page).last).to_have_text("it begins")
    expect(page.get_by_role("button", name="Bad answer")).to_have_count(0)
    computer.site.tape.add("go on", computer.ann, "it")
    page.set_viewport_size({"width": 1000, "height": 260})
    press(page, "Bad answer")
    expect(page.get_by_role("button", name="Add comment")).to_be_in_viewport(ratio=0.9)


def test_the_next_user_sees_no_title_and_no_search(page, computer):
    page.get_by_role("searchbox").fill("Second")
    expect(titles(page)).to_have_count(1)
    computer.sign_in(computer.bob)
    page.evaluate("window.dispatchEvent(new Event('focus'))")
    expect(page.locator(".chat-list-status")).to_have_text("No chats yet.")
    assert "Second" not in page.content() and count_stored(page) == 1  # The id of Bob's new chat.
    expect(page.get_by_role("searchbox")).to_have_value("")


def test_on_a_phone_the_list_opens_over_the_chat(page):
    page.set_viewport_size({"width": 360, "height": 640})
    expect(titles(page).first).to_be_hidden()
    shoot(page, "phone")
    press(page, "Chats")
    expect(shown(page).first).to_be_hidden()
    shoot(page, "phone-list")
    press(page, "<b>First</b>")
    expect(shown(page).first).to_have_text("<b>First</b>")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
