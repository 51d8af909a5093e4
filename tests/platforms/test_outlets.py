"""From a platform's webhook to the right client: several bots, workspaces, files and moves."""

from itertools import repeat

import pytest
from django.test import RequestFactory

from chat_state import File, TranscriptsConfig
from chat_state.contrib import slack, telegram
from chat_state.exceptions import InvalidValue, ReplyRefused
from chat_state.testing import advance
from tests.platforms.chats import SECRET
from tests.support.events import click, texts
from tests.support.platforms import (
    BOT,
    signed,
    slack_event,
    telegram_click,
    telegram_update,
)

bolt = pytest.importorskip("slack_bolt")
pytestmark = pytest.mark.backends("postgres")
sync_only = pytest.mark.parametrize("chat", ["slack", "telegram"], indirect=True)


@pytest.fixture
def bot(make_bot, quick_pace):
    return make_bot(transcripts=TranscriptsConfig())


def telegram_bot(bot, api, name=BOT, token="1:a"):
    client = telegram.Client(token, api_url=api.url)
    view = telegram.webhook_view(bot, secret_token="s", bot_username=name, client=client)

    def post(update):
        headers = {"X-Telegram-Bot-Api-Secret-Token": "s"}
        request = RequestFactory().post("/", update, "application/json", headers=headers)
        assert view(request).status_code == 200

    return post


def slack_app(bot, api, token=None, **options):
    from slack_sdk import WebClient

    options |= {"signing_secret": "s", "token_verification_enabled": False}
    slack.connect(app := bolt.App(client=WebClient(token, base_url=api.url), **options), bot)

    def post(payload):
        body, headers = signed(payload, "s")
        assert app.dispatch(bolt.BoltRequest(body=body.decode(), headers=headers)).status == 200

    return post


def ask_and_remind(bot):
    @bot.on_message
    def ask(thread, message):
        thread.schedule("remind", after=60)
        thread.reply("Pay?", buttons=thread.approval("pay", 1, choices=["yes"], timeout=100))

    bot.on_timer("remind")(lambda thread, timer: thread.reply("Well?"))
    bot.on_action("pay")(lambda thread, action: None)


def senders(api):
    return sorted((each["token"], each["text"][:4]) for each in api.messages.values())


def test_each_of_several_bots_posts_and_edits_its_own(bot, api):
    ask_and_remind(bot)
    posts = [telegram_bot(bot, api, f"bot{n}", f"{n}:t") for n in (1, 2)]
    apps = [slack_app(bot, api, f"xoxb-{n}") for n in (1, 2)]
    for number, (post, app) in enumerate(zip(posts, apps, strict=True)):
        post(telegram_update()), app(slack_event(envelope={"api_app_id": f"A{number}"}))
    advance(bot, 100)
    tokens = ("1:t", "2:t", "xoxb-1", "xoxb-2")
    assert senders(api) == [(token, text) for token in tokens for text in ("Pay?", "Well")]
    assert api.chat().count("Pay?\n\nTimed out") == 4


def test_each_workspace_gets_its_token_from_the_installation_store(bot, api, tmp_path):
    from slack_sdk.oauth.installation_store import FileInstallationStore, Installation

    installed = FileInstallationStore(base_dir=str(tmp_path))
    ask_and_remind(bot)
    post = slack_app(bot, api, installation_store=installed)
    for team, enterprise, is_org in (("T1", None, False), ("T2", "E1", False), (None, "E2", True)):
        where = {"team_id": team, "enterprise_id": enterprise, "is_enterprise_install": is_org}
        installed.save(Installation(user_id="U9", bot_token=f"x-{team}", bot_id="B", **where))
        install = where | {"user_id": "UBOT", "is_bot": True}
        envelope = {"authorizations": [install], **where, "team_id": team or "T3"}
        post(slack_event(envelope=envelope, channel=f"C{team}"))
    advance(bot, 100)
    assert senders(api) == [
        (f"x-{t}", text) for t in (None, "T1", "T2") for text in ("Pay?", "Well")
    ]


@sync_only
def test_buttons_in_another_conversation_show_the_outcome_too(chat, api):
    def ask(thread):
        tokens = thread.approval("pay", 1, choices=["yes"], allowed=["boss"], anywhere=True)
        thread.once("ask", lambda: chat.reply(chat.bot.thread(office), "Boss?", buttons=tokens))
        chat.reply(thread, "Asked", buttons=tokens)

    office = chat.key.replace("C1", "C2").replace("-7", "-8")
    chat.connect(), chat.bot.on_action("pay")(lambda thread, action: None)
    chat.run(ask)
    chat.bot.dispatch(click(api.tokens()[0], conversation=office, actor="boss", platform=chat.name))
    assert api.chat() == ["Boss?\n\nDecided: yes", "Asked\n\nDecided: yes"]


@pytest.mark.parametrize("news", ["migrate_to_chat_id", "migrate_from_chat_id", "a refusal"])
def test_a_conversation_follows_its_group_into_a_supergroup(bot, api, news):
    def update(text, chat, **fields):
        sent = telegram_update(text, **fields)
        sent["message"]["chat"] = {"id": chat, "type": "group"}
        return sent

    @bot.on_message
    def count(thread, message):
        thread.subscribe()
        number = thread.update_state(lambda seen: (seen or 0) + 1)
        if number == 1:
            thread.schedule("remind", after=60)
        buttons = thread.approval("pay", 1, choices=["yes"]) if number == 1 else None
        thread.reply(f"{number} after {texts(thread.transcript.last(9))[0]}", buttons=buttons)

    bot.on_timer("remind")(lambda thread, timer: thread.reply("Well?"))
    bot.on_action("pay")(lambda thread, action: thread.reply("Paid"))
    post = telegram_bot(bot, api)
    post(update("/go", -5, entities=[{"type": "bot_command", "offset": 0, "length": 3}]))
    api.supergroups[-5] = -1005
    if news != "a refusal":
        here, there = (-5, -1005) if "to" in news else (-1005, -5)
        post(update(None, here, message_id=2, **{news: there}))
    else:
        advance(bot, 60)
    post(update("Same id as the first, and no mention", -1005))
    pressed = telegram_click(api.tokens()[0])
    pressed["callback_query"]["message"]["chat"] = {"id": -1005, "type": "supergroup"}
    post(pressed), advance(bot, 60)
    moved = [each["text"] for each in api.messages.values() if each["chat_id"] == -1005]
    assert (sorted(moved), bot.failed()) == (["2 after /go", "Paid", "Well?"], [])


def test_a_messages_files_are_downloaded_by_reference(bot, api):
    got, api.files = [], {"F1": [b"sl", b"ack"], "big": [b"photo"], "F2": [b"shared"]}
    bot.on_message(lambda t, m: got.extend((f.name, f.media_type, t.download(f)) for f in m.files))
    sizes = [{"file_id": "small"}, {"file_id": "big", "file_size": 5}]
    telegram_bot(bot, api)(telegram_update(None, photo=sizes))
    file = {"id": "F1", "name": "a.pdf", "mimetype": "application/pdf"}
    files = [file | {"url_private": f"{api.url}files/F1"}, {"id": "F2"}]
    slack_app(bot, api, "xoxb-1")(slack_event(subtype="file_share", files=files))
    assert got == [
        ("photo.jpg", "image/jpeg", b"photo"),
        ("a.pdf", "application/pdf", b"slack"),
        ("file", "application/octet-stream", b"shared"),
    ]
    assert [each["token"] for each in api.sent("download")] == ["1:a", "xoxb-1", "xoxb-1"]


@sync_only
def test_a_download_stops_at_its_limit_and_follows_no_redirect(chat, api):
    def download(name, size=None, **options):
        reference = f"{api.url}files/{name}" if chat.name == "slack" else name
        file = File(name=name, size=size, reference=reference)
        return chat.bot.thread(chat.key).download(file, **options)

    chat.connect()
    api.files = {"endless": repeat(b"x" * 65536), "sign-in": [b"<html>"]}
    for size in (10**9, None):
        with pytest.raises(InvalidValue, match="limit of 100,000 bytes"):
            download("endless", size, limit=100_000)
    with pytest.raises(ReplyRefused, match="302") as refused:
        download("private")
    assert [each["name"] for each in api.sent("download")] == ["endless", "private"]
    assert (refused.value.__context__, SECRET in str(refused.value)) == (None, False)


@pytest.mark.parametrize("chat", ["slack"], indirect=True)
def test_slacks_token_goes_to_no_other_host(chat, api):
    chat.connect()
    with type(api)() as other:
        for url in (f"{other.url}files/a", f"{api.url[:-1]}@{other.url[7:]}files/a"):
            with pytest.raises(InvalidValue, match="own file host"):
                chat.bot.thread(chat.key).download(File(name="a", reference=url))
    assert other.calls == []
