"""The JavaScript of the docs, as it is written there, with the real hooks in Chromium."""

import re
import subprocess
from functools import cache
from pathlib import Path

import pytest

from tests.browser.pages import expect, go_offline, lose_the_answer, say, until
from tests.docs.test_code import PAGES
from tests.support.chromium import shoot
from tests.support.node import CLIENTS, need_clients
from tests.support.processes import ROOT

need_clients()
SENDS = re.compile(r"/chat/(ai|ag-ui|ag-ui/agent/default/run)$")
READS = re.compile(r"/(stream|ag-ui|run)$")
USES = {
    "ai6": {"chat-fetch.js", "chat-hooks.js", "use-chat.jsx"},
    "ai7": {"chat-fetch.js", "chat-hooks.js", "use-chat.jsx"},
    "assistant-ui": {"chat-fetch.js", "chat-hooks.js", "assistant-ui.jsx"},
    "copilotkit": {"chat-fetch.js", "ag-ui-fetch.js", "copilotkit.jsx"},
    "http-agent": {"chat-fetch.js", "ag-ui-fetch.js", "http-agent.js"},
}
OVER_AG_UI = {
    "assistant-ui-ag-ui": {*USES["assistant-ui"], "ag-ui-fetch.js", "assistant-ui-agent.js"}
}


def snippets():
    """Each with the name of its file, which its first line gives."""
    text = "".join((ROOT / page).read_text() for page in PAGES)
    blocks = re.findall(r"```(?:[jt]sx?|mjs|javascript|typescript)\n(.*?)```", text, re.S)
    return [(block.partition("\n")[0].removeprefix("// "), block) for block in blocks]


@cache
def bundle(name, static):
    (folder := static.parent / "snippets").mkdir(exist_ok=True)
    for file, code in snippets():
        (folder / file).write_text(code)
    command = ["node", CLIENTS / "bundle.js", folder, static, name]
    taken = subprocess.check_output(command, text=True).split()
    assert {Path(file).name for file in taken} - {"<stdin>"} == (USES | OVER_AG_UI).get(name, set())


@pytest.fixture(params=USES)
def page(request, computer):
    bundle(request.param, computer.site.static)
    page = computer.context.new_page()
    page.route(lambda url: not url.startswith(computer.url), lambda route: route.abort())
    page.goto(f"{computer.url}client/{request.param}")
    return page


def shows(page, *texts):
    """Each once, and in this order."""
    once = "".join(f"(?!.*{text}.*{text})" for text in texts)
    pattern = re.compile(f"^{once}.*{'.*'.join(texts)}", re.S)
    expect(page.locator("main")).to_have_text(pattern)


def send(page, text):
    page.get_by_role("textbox").fill(text)
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    page.get_by_role("textbox").press("Enter")


def history(page, computer):
    messages = page.request.get(f"{computer.url}chat/ai/main/messages").json()
    return ["".join(part.get("text", "") for part in each["parts"]) for each in messages]


def test_each_snippet_is_run():
    assert sorted(name for name, _ in snippets()) == sorted(
        set().union(*(USES | OVER_AG_UI).values())
    )


@pytest.mark.parametrize("server", ["wsgi", "asgi"])
@pytest.mark.quick_for(["wsgi", "ai7"])
def test_what_did_not_get_through_is_sent_again_as_its_user_only(page, computer):
    def while_offline(act):
        expect(page.get_by_role("textbox")).to_be_visible()
        tried = go_offline(page, SENDS)
        act()
        until(page, lambda: tried)

    def lose_one_answer():
        page.unroute(SENDS)
        page.route(SENDS, lose_the_answer, times=1)

    send(page, "Hi")
    shows(page, "Heard Hi")
    while_offline(lambda: send(page, "Refund"))
    computer.sign_in(computer.ann)  # That changes the CSRF token.
    lose_one_answer()
    approve = page.get_by_role("button", name="Approve")
    expect(approve).to_be_visible()
    page.reload()
    expect(approve).to_be_visible()
    shoot(page, page.url.rpartition("/")[2])
    while_offline(approve.click)
    lose_one_answer()
    shows(page, "Heard Hi", "Refund", "Shall I", "Settled")

    while_offline(lambda: send(page, "A secret"))
    with page.expect_event("load"):
        computer.sign_in(computer.bob)
        page.unroute(SENDS)
    send(page, "Next")
    shows(page, "Heard Next")
    assert not re.search("Refund|secret", page.content())
    assert computer.handled(computer.ann) == [["Hi"], ["Refund"], ["approve"]]
    assert computer.handled(computer.bob) == [["Next"]]


HOLD_THE_REPLAY = """
const plain = fetch, released = new Promise((resolve) => (window.release = resolve));
window.fetch = async (url, init) => {
  const response = await plain(url, init);
  if (!String(url).endsWith("/stream")) return response;
  return new Response(response.body.pipeThrough(new TransformStream({ start: () => released })));
};"""


@pytest.mark.parametrize("page", ["ai6", "ai7"], indirect=True)
@pytest.mark.quick_for(["ai7"])
def test_a_decision_counts_while_a_reloaded_page_replays_its_question(page, computer):
    send(page, "Refund"), shows(page, "Shall I")
    page.add_init_script(HOLD_THE_REPLAY), page.reload()
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
    page.get_by_role("button", name="Approve").click()
    page.evaluate("release()")
    shows(page, "Shall I", "Settled")


@pytest.mark.quick_for(["ai6"], ["http-agent"])
def test_a_stream_that_is_cut_again_and_again_goes_on_and_can_be_stopped(page, computer):
    tape, cuts = computer.site.tape, len(computer.site.tape.read("held"))
    computer.context.add_cookies([{"name": "cut", "value": "1", "url": computer.url}])
    send(page, "Tell Story")
    for number in range(cuts, cuts + 2):
        until(page, lambda: len(tape.read("held")) > number)  # noqa: B023
        shows(page, "Tell Story", "Story begins")
        if number > cuts:
            computer.context.clear_cookies(name="cut")
            tape.add("go on", computer.ann, "Story")
        tape.add("cut", *tape.read("held")[number])
    shows(page, "Tell Story", "Story begins", "and ends")

    send(page, "Tell Saga")
    shows(page, "Saga begins")
    page.locator("button:text-is('Stop'), button:has(.lucide-square)").click()
    until(
        page, lambda: "stopped" in page.request.get(f"{computer.url}chat/ai/main/messages").text()
    )
    assert computer.handled(computer.ann) == [["Tell Story"], ["Tell Saga"]]


@pytest.mark.parametrize("server", ["one thread"])
@pytest.mark.volume
def test_a_server_that_keeps_no_stream_open_is_asked_again_and_again(page, computer):
    send(page, "Tell Story")
    shows(page, "Tell Story", "Story begins")
    for _ in range(2):
        page.wait_for_event("response", lambda response: READS.search(response.url))
    computer.site.tape.add("go on", computer.ann, "Story")
    shows(page, "Tell Story", "Story begins", "and ends")
    assert "goes on" not in page.inner_text("body")
    assert computer.handled(computer.ann) == [["Tell Story"]]


def test_copilotkit_lists_the_users_chats(computer):
    for name in ("one", "two"):
        page = computer.open(f"widget?chat={name}")
        say(page, f"Chat {name}")
        expect(page.locator(".chat-bot")).to_have_count(1)
    bundle("copilotkit-threads", computer.site.static)
    page.route(lambda url: not url.startswith(computer.url), lambda route: route.abort())
    page.goto(f"{computer.url}client/copilotkit-threads")
    expect(page.locator("main p")).to_have_text(["two: Chat two", "one: Chat one"])


@pytest.mark.quick_for(["ai6"], ["assistant-ui"])
def test_a_card_shows_progress_and_a_reload_shows_the_same(page, computer):
    send(page, "Track")
    for _ in ("as it is written", "after a reload"):
        shows(page, "Your parcel: packed")
        page.reload()
    shows(page, "Your parcel: packed")
    computer.site.tape.add("go on", computer.ann, "Track")
    for _ in ("as it is written", "after a reload"):
        shows(page, "Your parcel: sent", "Our <help>")
        expect(page.locator("main")).not_to_contain_text(re.compile("packed|No scales"))
        page.reload()


@pytest.mark.parametrize("page", ["ai6", "ai7", "copilotkit"], indirect=True)
@pytest.mark.quick_for(["ai7"])
def test_a_tool_of_the_page_runs_also_after_a_reload(page, computer):
    def is_result(request):
        return "Orders" in (request.post_data or "")

    def results(route):
        return route.abort() if is_result(route.request) else route.continue_()

    page.evaluate("document.title = 'Home'")
    send(page, "Where am I?")
    shows(page, "You are on Home")
    page.evaluate("document.title = 'Orders'"), page.route(SENDS, results)
    with page.expect_event("requestfailed", is_result):
        send(page, "Where am I now?")
    page.reload()
    shows(page, "You are on Home", "You are on Client")
    assert computer.handled(computer.ann) == [["Where am I?"], ["Where am I now?"]]


@pytest.mark.parametrize("page", ["ai6", "ai7", "assistant-ui"], indirect=True)
@pytest.mark.quick_for(["ai7"])
def test_an_earlier_question_is_approved_after_a_newer_message(page, computer):
    send(page, "Refund"), shows(page, "Shall I")
    send(page, "Hi"), shows(page, "Heard Hi")
    page.get_by_role("button", name="Approve").click()
    shows(page, "Shall I", "Settled", "Heard Hi")
    assert computer.handled(computer.ann) == [["Refund"], ["Hi"], ["approve"]]


@pytest.mark.parametrize("page", ["ai6", "ai7"], indirect=True)
@pytest.mark.quick_for(["ai6"])
def test_a_file_is_uploaded_and_a_stop_before_any_text_is_marked(page, computer):
    file = {"name": "é.csv", "mimeType": "text/csv", "buffer": b"a,b"}
    page.get_by_label("Files").set_input_files(file), send(page, "Think")
    until(page, lambda: computer.handled(computer.ann) == [["Think", 3]])
    page.get_by_role("button", name="Stop").click()
    for _ in ("at once", "after a reload"):
        shows(page, "é.csv", "Think", "stopped")
        address = page.get_by_role("link").get_attribute("href")
        assert page.request.get(computer.url + address[1:]).body() == b"a,b"
        page.reload()


@pytest.mark.parametrize("page", ["assistant-ui", "assistant-ui-ag-ui"], indirect=True)
def test_assistant_ui_edits_regenerates_and_stops(page, computer):
    for text in ("One", "Two", "Three"):
        send(page, text), shows(page, f"Heard {text}")
    page.get_by_role("button", name="Edit").nth(1).click()
    page.get_by_label("New text").fill("Other"), page.get_by_label("New text").press("Enter")
    shows(page, "Heard One", "Heard Other")
    assert history(page, computer) == ["One", "Heard One", "Other", "Heard Other"]
    page.get_by_role("button", name="Again").last.click()
    until(page, lambda: computer.handled(computer.ann)[3:] == [["Other"], ["Other"]])
    shows(page, "Heard One", "Heard Other")
    send(page, "Tell Saga"), shows(page, "Saga begins")
    page.get_by_role("button", name="Stop").click()
    until(
        page,
        lambda: history(page, computer)[2:] == ["Other", "Heard Other", "Tell Saga", "Saga begins"],
    )


@pytest.mark.parametrize("server", ["wsgi", "asgi"])
@pytest.mark.quick_for(["asgi", "ai7"], ["asgi", "http-agent"])
def test_a_persons_reply_appears_in_the_open_page(page, computer):
    send(page, "Hi"), shows(page, "Heard Hi")
    send(page, "Person"), shows(page, "Heard Hi", "Person", "Dana: Here I am")
    send(page, "Next"), shows(page, "Heard Hi", "Dana: Here I am", "Heard Next")
