"""The widget's files, cards, sources and marks."""

from base64 import b64decode

import pytest

from tests.browser.pages import expect, say, until
from tests.browser.test_widget_sending import attach, hold
from tests.support.chromium import shoot

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9aw"
PNG += "AAAABJRU5ErkJggg=="
GIVE = """(target, [type, name]) => {
  const data = new DataTransfer();
  data.items.add(new File(["abc"], name, { type: "text/plain" }));
  const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
  target.dispatchEvent(new (type === "paste" ? ClipboardEvent : DragEvent)(type, options));
}"""


@pytest.mark.parametrize("server", ["asgi"])
def test_files_are_picked_pasted_and_dropped_and_stay_through_an_edit(computer):
    page, picture = computer.open("widget"), b64decode(PNG)
    expect(page.locator("chat-state[data-state=ended]")).to_be_visible()
    file = {"name": "<b>.png", "mimeType": "image/png", "buffer": picture}
    page.locator("[type=file]").set_input_files(file)
    page.get_by_role("textbox").evaluate(GIVE, ["paste", "pasted.txt"])
    page.locator(".chat-history").evaluate(GIVE, ["drop", "dropped.txt"])
    attach(page, "photo.heic", 5_000_000)
    expect(page.locator(".chat-picked")).to_have_count(4)
    expect(page.locator(".chat-picked canvas")).to_have_count(1)
    say(page, "Fail")
    expect(page.get_by_role("img", name="<b>.png")).to_have_js_property("naturalWidth", 1)
    computer.site.tape.wait_for("handled", 1)
    expect(page.get_by_role("button", name="Try again")).to_be_visible()
    computer.site.tape.add("go on", computer.ann, "Fail")
    page.get_by_role("button", name="Try again").click()
    expect(page.locator(".chat-bot")).to_contain_text("Heard Fail")
    page.get_by_role("button", name="Change this message").click()
    page.get_by_role("button", name="Remove photo.heic").click()
    page.get_by_label("The new text").last.fill("Look"), page.keyboard.press("Enter")
    expect(page.locator(".chat-bot")).to_contain_text("Heard Look")
    shoot(page, "files")
    with page.expect_download() as download:
        page.get_by_role("link", name="dropped.txt").click()
    assert (download.value.suggested_filename, download.value.path().read_text()) == (
        "dropped.txt",
        "abc",
    )
    sizes = [len(picture), 3, 3, 5_000_000]
    assert computer.handled(computer.ann) == [["Fail", *sizes]] * 2 + [["Look", *sizes[:3]]]


def test_an_upload_shows_its_progress_and_can_be_cancelled(computer):
    page = computer.open("widget")
    held = hold(page, "**/files")
    attach(page, "slow.txt"), say(page, "Hi")
    expect(page.get_by_role("progressbar", name="Uploading slow.txt")).to_be_visible()
    until(page, lambda: held), page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_role("textbox")).to_have_value("Hi")
    page.get_by_role("button", name="Remove slow.txt").click(), say(page, "Without")
    expect(page.locator(".chat-text")).to_have_text(["Without", "Heard Without"])
    assert computer.handled(computer.ann) == [["Without"]]


def test_a_card_is_its_text_until_the_page_draws_it(computer):
    page = computer.open("widget")
    say(page, "Track")
    expect(card := page.locator(".chat-card")).to_have_text("It is <b>packed</b>")
    page.locator("chat-state").evaluate(
        "chat => { chat.cards = { parcel: ({ step }) => `Step: ${step}` }; }"
    )
    expect(card).to_have_text("Step: packed")
    computer.site.tape.add("go on", computer.ann, "Track")
    expect(card).to_have_text("Step: sent")
    expect(page.get_by_role("link", name="Our <help>")).to_be_visible()
    links = page.get_by_role("link").evaluate_all("all => all.map(a => a.getAttribute('href'))")
    assert links == ["/orders/42", "https://shop.test/a", "https://shop.test/help"]
    expect(page.locator(".chat-failed")).to_have_text("weigh failed")
    shoot(page, "card")
    assert "No scales" not in page.content()


def test_a_stop_ends_all_and_gives_back_what_waited_and_marks_stay(computer):
    page = computer.open("widget")
    say(page, "Fail")
    expect(page.locator(".chat-status")).to_have_text("This could not be answered.")
    say(page, "Think"), say(page, "Second"), attach(page, "a.txt"), say(page, "Third")
    expect(page.locator(".chat-items .chat-user")).to_have_count(4)
    until(page, lambda: len(computer.handled(computer.ann)) == 2)
    page.get_by_role("button", name="Stop").click()
    for _ in ("at once", "after a reload"):
        expect(page.locator(".chat-note")).to_have_text(["This could not be answered.", "Stopped."])
        expect(page.get_by_role("textbox")).to_have_value("Second\n\nThird")
        expect(page.locator(".chat-text")).to_have_text(["Fail", "Think"])
        page.reload()
    expect(page.locator(".chat-picked")).to_have_text("a.txt"), say(page, "Now")
    until(page, lambda: computer.handled(computer.ann) == [["Fail"], ["Think"], ["Now", 2]])


def test_code_runs_left_to_right_and_a_growing_box_keeps_the_end_in_sight(computer):
    page = computer.open("widget")
    say(page, "Echo مرحبا\n\n```\nf(1);\n```\n\n" + "line\n\n" * 40)
    expect(page.locator(".chat-bot pre")).to_have_css("direction", "ltr")
    say(page, "Tell Story")
    expect(page.get_by_text("Story begins")).to_be_in_viewport()
    page.get_by_role("textbox").fill("long\n" * 9)
    computer.site.tape.add("go on", computer.ann, "Story")
    expect(page.locator(".chat-bot .chat-text").last).to_have_text("Story begins and ends")
    expect(page.locator(".chat-bot .chat-actions").last).to_be_in_viewport(ratio=1)


@pytest.mark.volume
@pytest.mark.parametrize("server", ["asgi"])
def test_eight_widgets_share_a_browsers_six_connections(computer):
    page = computer.open("widget?" + "&".join(f"chat={number}" for number in range(8)))
    expect(page.locator("chat-state[data-state=ended]")).to_have_count(8)
    for number, widget in enumerate(page.locator("chat-state").all()):
        say(widget, f"Tell {number}")
        expect(widget.locator(".chat-bot")).to_contain_text(f"{number} begins")
    page.get_by_role("button", name="Stop").first.click()
    expect(page.locator(".chat-note")).to_have_text("Stopped.")
    for number in range(8):
        computer.site.tape.add("go on", computer.ann, str(number))
    expect(
        page.get_by_text("and ends", exact=False).and_(page.locator(".chat-text *"))
    ).to_have_count(7)
