"""The inbox and the list of feedback, on a database and on Redis."""

import html
import re

import pytest
from django.contrib import admin
from django.contrib.admin.models import LogEntry
from django.urls import path

from chat_state import Card, Channel, Outlet, Retry, StoreConfig, ToolCall, TranscriptsConfig
from chat_state.admin import inbox
from chat_state.exceptions import StoreUnavailable
from chat_state.runtime import feedback
from chat_state.stores import MemoryStore
from chat_state.testing import advance
from tests.admin.pages import BASE, HOSTILE, links, page
from tests.admin.test_pages import LISTS, crawl
from tests.platforms.chats import Chat
from tests.support.events import mention
from tests.web.pages import User, events, urlconf

pytestmark = pytest.mark.backends("postgres", "redis")
ALL_RIGHTS = ("view_inbox", "take_over_chat", "hand_back_chat", "reply_to_chat", "decide_approval")


@pytest.fixture
def bot(empty, make_bot, settings):
    bot = make_bot(transcripts=TranscriptsConfig(), retry=Retry())
    bot.decided = []
    settings.ROOT_URLCONF = urls = urlconf(bot, identify=lambda request: request.headers["X-User"])
    urls.urlpatterns.append(path("admin/", admin.site.urls))

    @bot.on_message
    def answer(thread, message):
        thread.ask_for_staff(f"About {message.text}"), thread.set_state(message.text)
        thread.schedule("later", message.text, after=9999)
        call = ToolCall("1", "look_up", {"for": message.text}, result=f"found {HOSTILE}")
        tokens = thread.approval("pay", message.text, choices=["approve", "deny"], allowed="staff")
        parts = [call, f"**Pay** {message.text}?", Card("order", 1, text="A card")]
        thread.reply(iter(parts), buttons=tokens, markdown=True)

    bot.on_action("pay")(lambda thread, action: bot.decided.append(action.choice))
    return bot


def press(client, shown, name, **fields):
    address = html.unescape(re.search(rf'action="([^"]*/{name}/[^"]*)"', shown)[1])
    form_id = re.search(r'name="form_id" value="(\w+)"', shown)[1]
    return client.post(address, {"form_id": form_id, **fields}, follow=True).content.decode()


def opened(client):
    return page(client, links(page(client, "inbox/"), "/inbox/chat/")[-1])


def test_a_shift(bot, staff):
    dana, eli, ann = staff(*ALL_RIGHTS), staff(*ALL_RIGHTS), User()
    User("bob").send("first")
    file = ann.upload(b"<b>", "a.html", "text/html").json()
    ann.send(HOSTILE, id="1", files=[file])
    listed = page(dana, "inbox/")
    assert listed.index("About first") < listed.index("About &lt;script&gt;")
    mine, theirs = opened(dana), opened(eli)
    parts = ("<strong>Pay</strong>", "Tool: <bdi>look_up", "found &lt;script", "A card", "Approve")
    assert [part for part in parts if part not in mine] == []
    download = dana.get(links(mine, "/inbox/file/")[0])
    assert (download.content, download["Content-Type"]) == (b"<b>", "application/octet-stream")

    for _ in range(2):
        assert "You have this chat" in press(dana, mine, "reply", text="Hello\r\nthere")
    refused = press(eli, theirs, "reply", text="My own words")
    assert "Someone else" in refused and "My own words</textarea>" in refused
    assert "Someone else" in press(eli, theirs, "hand_back", assignee="")
    ann.send("thanks")
    assert ann.history()[2:] == ["Staff: Hello\nthere", "thanks"]
    assert "Unanswered" in page(dana, "inbox/")
    assert bot.transcripts.list("web:ann", roles="operator")[0].text == "Hello\nthere"
    for change in ({"text": "other", "edit": True}, {"text": HOSTILE, "again": True}):
        assert ann.post("widget/c/send", {"id": "1", **change}).status_code == 409

    press(dana, mine, "decide", choice="approve")
    too_late = press(eli, theirs, "decide", choice="deny")
    assert re.search(r"no longer open\. \S+ has decided: approve", too_late)
    assert bot.decided == ["approve"]
    assignee = bot.chats("web:ann")[0].assignee
    assert "About &lt;" not in press(dana, opened(dana), "hand_back", assignee=assignee)
    logged = LogEntry.objects.order_by("pk").values_list("change_message", flat=True)
    assert [*dict.fromkeys(logged)] == ["Take over", "Reply", "Decide", "Hand back"]


@pytest.mark.parametrize("platform", ["slack", "telegram"])
def test_a_reply_reaches_a_platform_once_and_goes_with_its_reader(bot, staff, api, platform):
    chat, dana = Chat(platform, False, api, bot), staff(*ALL_RIGHTS)
    chat.connect()
    bot.dispatch(mention("help", conversation=chat.key, platform=platform))
    shown, before = opened(dana), api.chat()
    for _ in range(2):
        press(dana, shown, "reply", text="Hi <!channel> *5*")
    assert (api.chat(), api.pings) == ([*before, "Staff: Hi <!channel> *5*"], [])
    assert "Hi &lt;!channel&gt; *5*" in opened(dana)
    bot.erase_user(f"{platform}:U1")
    assert "!channel" not in opened(dana)


def test_a_reply_is_kept_while_the_store_is_away(bot, staff, monkeypatch):
    def away(*arguments, **options):
        raise StoreUnavailable("It is away.")

    client, ann = staff(), User()
    ann.send("a")
    shown = opened(client)
    with monkeypatch.context() as patch:
        patch.setattr(type(bot.store.storage.backend), "read", away)
        refused = press(client, shown, "reply", text="My <words>")
    assert "It is away." in refused and "My &lt;words&gt;</textarea>" in refused


def test_a_reply_that_is_sent_again_after_the_hand_back_takes_nothing_over(bot, staff):
    dana, eli, ann = staff(), staff(), User()
    ann.send("a")
    shown = opened(dana)
    press(dana, shown, "reply", text="Hello")
    bot.hand_back(ann.key)
    press(dana, shown, "reply", text="Hello")
    assert bot.chats(needs_staff=True) == []
    ann.send("b")
    press(eli, opened(eli), "take_over")
    assert "Hello</textarea>" not in press(dana, shown, "reply", text="Hello")
    assert ann.history().count("Staff: Hello") == 1


@pytest.mark.parametrize("name", ["feedback", "usage"])
def test_a_channel_whose_store_is_away_hides_no_other(bot, staff, monkeypatch, name):
    def away(*arguments, **options):
        raise StoreUnavailable("It is away.")

    client = staff()
    Channel("other", store=StoreConfig(adapter=MemoryStore(), transcripts=TranscriptsConfig()))
    monkeypatch.setattr(type(bot.store.storage.backend), "read", away)
    response = client.get(f"{BASE}{name}/")
    assert response.status_code == 503 and b"It is away." in response.content
    assert b'<option value="other">' in response.content
    assert '<option value="other" selected>' in page(client, f"{name}/", channel="other")


def test_a_decisions_result_comes_last_and_is_news(bot, staff):
    def tag():
        return next(events(ann.client.get("/chat/chats/c/news")))["tag"]

    bot.on_action("other")(lambda thread, action: thread.reply("Paid"))
    client, ann = staff(), User()
    ann.send("a")
    thread, tags = bot.thread(ann.key, user_id="web:ann"), [tag()]
    buttons = thread.approval("other", 1, choices=["approve", "deny"], allowed="staff")
    thread.reply("May I?", buttons=buttons), tags.append(tag())
    press(client, opened(client), "reply", text="Hello"), tags.append(tag())
    ann.send("b"), tags.append(tag())
    bot.decide(bot.approvals()[-1].id, "approve", by="dana"), tags.append(tag())
    assert ann.history()[-3:] == ["Staff: Hello", "b", "Paid"]
    assert (tags[0], tags[2], len({*tags})) == (None, tags[3], 4)


def test_each_button_needs_its_permission(bot, staff):
    User().send("secret")
    whole, reader = opened(staff()), staff("view_inbox")
    assert not re.search(r"formaction|<textarea", opened(reader))
    for name in ("take_over", "hand_back", "reply", "decide"):
        assert "403 Forbidden" in press(reader, whole, name, text="a", choice="approve")
    outsider = staff("view_overview", *ALL_RIGHTS[1:])
    for each in (
        "inbox/",
        "feedback/",
        links(page(reader, "inbox/"), "/inbox/chat/")[0][len(BASE) :],
    ):
        assert outsider.get(BASE + each).status_code == 403
    assert "Only the person" in press(
        staff("view_inbox", "reply_to_chat"), whole, "reply", text="a"
    )
    assert not bot.chats()[0].assignee and not bot.decided


def test_a_page_is_sent_again_only_when_it_has_changed(bot, staff):
    client, ann = staff(), User()
    ann.send("a"), bot.take_over(ann.key, "dana")
    [address, *_] = links(page(client, "inbox/"), "/inbox/chat/")
    tag = re.search(r'data-tag="(\w+)"', page(client, address))[1]
    assert client.get(f"{address}&seen={tag}").status_code == 204
    ann.send("news")
    assert "news" in page(client, f"{address}&seen={tag}")
    assert not client.get(f"{address}&seen={tag}").cookies  # A sign-in may have replaced them.
    bot.erase_user("web:ann")
    assert client.get(address).status_code == 404 and "Nobody" in page(client, "inbox/")


def test_feedback_is_listed_filtered_and_paged(bot, staff):
    where, client = bot.scope.conversation("c"), staff("view_feedback")
    for number in range(53):
        bot.transcripts.append(
            "u", f"reply {number}.", role="assistant", conversation="c", platform="web"
        )
    *rated, unrated = bot.transcripts.list("u")
    for number, entry in enumerate(rated):
        feedback.give(bot.setup, where, entry.id, 1 if number else -1, f"{HOSTILE} {number}")
    feedback.give(bot.setup, where, rated[1].id, None, "")
    newest = page(client, "feedback/")
    assert newest.index("reply 51.") < newest.index("reply 2.") and unrated.text not in newest
    for shown in (
        page(client, links(newest, "before=")[0]),
        page(client, "feedback/", thumbs="down"),
    ):
        assert re.findall(r"reply \d+", shown) == ["reply 0"] and "&gt; 0" in shown
    chat = page(client := staff(), "inbox/chat/", channel="bot", id=where.id)
    older = page(client, links(chat, "before=")[0])
    assert re.findall(r'plain">(reply \d+)', older) == ["reply 0", "reply 1", "reply 2"]
    assert client.get(f"{BASE}feedback/1/change/").status_code == 404


@pytest.mark.parametrize("keys", ["missing", "wrong", "mixed"])
@pytest.mark.system
def test_what_no_key_opens_is_marked_and_the_rest_is_shown(bot, staff, use_keys, new_key, keys):
    client, ann = staff(), User()
    use_keys(new_key()), ann.send("old secret", id="1")
    feedback.give(
        bot.setup,
        bot.scope.conversation(ann.key),
        bot.transcripts.list("web:ann")[-1].id,
        -1,
        "bad",
    )
    bot.dispatch(mention("no outlet", conversation="x")), advance(bot, 10_000)
    assert bot.failed()
    use_keys(*[new_key()] * (keys != "missing"))
    if keys == "mixed":
        User("bob").send("new words", id="1")
    pages = crawl(client, [*LISTS, "usage"])
    everything = "".join(pages.values())
    assert "no key in CHAT_STATE_ENCRYPTION_KEYS" in pages[f"{BASE}inbox/"]
    assert "old secret" not in everything and ("new words" in everything) == (keys == "mixed")
    refused = client.post(f"{BASE}transcriptentry/export/?user=web:ann", follow=True)
    assert b"Nothing was exported" in refused.content and not LogEntry.objects.exists()


def test_an_id_with_no_platform_leads_to_its_user_on_any_store(bot, staff):
    client = staff()
    User().send("my words", id="1")
    shown = client.get(f"{BASE}transcriptentry/chat/?user=ann", follow=True)
    assert shown.redirect_chain[-1][0].endswith("web%3Aann") and b"my words" in shown.content
    assert client.post(f"{BASE}transcriptentry/export/?user=ann").status_code == 302


def test_a_decision_is_logged_also_when_its_handler_raises(empty, make_channel, staff):
    bot, client = make_channel(transcripts=TranscriptsConfig()), staff()
    bot.on_action("pay")(lambda thread, action: 1 / 0)
    bot.thread("c").approval("pay", 1, choices=["approve"], allowed="staff")
    bot.take_over("c", "dana")
    [approval] = bot.approvals()
    assert "ZeroDivisionError" in press(client, opened(client), "decide", choice="approve")
    [entry] = LogEntry.objects.all()
    assert f"approve, for {approval.id[:12]}" in entry.object_repr and not bot.approvals()
    assert entry.change_message == "Decide, with an error"


def test_the_page_says_that_a_decisions_turn_has_failed(empty, make_bot, staff):
    bot, client = make_bot(transcripts=TranscriptsConfig(), retry=Retry(attempts=1)), staff()
    bot.on_message(lambda thread, said: thread.approval("pay", 1, choices=["y"], allowed="staff"))
    bot.on_action("pay")(lambda thread, action: 1 / 0)
    bot.dispatch(mention())
    assert "may not have been carried out" in press(client, opened(client), "decide", choice="y")


def test_a_reply_that_failed_and_is_sent_again_arrives_once(empty, make_channel, staff):
    bot, client, posted = make_channel(transcripts=TranscriptsConfig()), staff(), []

    class Shaky(Outlet):
        def post(self, part):
            posted.append(part.text)
            assert len(posted) > 1

    bot.add_outlet("c", Shaky), bot.on_message(lambda thread, message: thread.ask_for_staff())
    bot.dispatch(mention(platform="slack"))
    refused = press(client, opened(client), "reply", text="Hello")
    assert "could not be sent" in refused and "Hello</textarea>" in refused
    assert "could not be sent" not in press(client, refused, "reply", text="Hello")
    assert not bot.failed() and posted == ["Staff: Hello"] * 2
    [entry] = bot.transcripts.list("slack:U1", roles="operator")
    assert entry.platform == "slack"


def test_chats_that_staff_have_hide_none_that_waits(bot, staff, monkeypatch):
    monkeypatch.setattr(inbox, "_ROWS_SHOWN", 2)
    for key in "xyz":
        bot.take_over(key, "dana")
    User().send("a")
    listed = page(staff(), "inbox/")
    assert "About a" in listed and 'data-count="2"' in listed and "Only the oldest" in listed
