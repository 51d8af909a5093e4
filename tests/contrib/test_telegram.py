import json
from functools import partial

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.test import RequestFactory

from chat_state.contrib import telegram
from chat_state.exceptions import StoreUnavailable
from tests.support.platforms import BOT, telegram_click, telegram_update

pytestmark = pytest.mark.backends("memory")
message = partial(telegram.message, bot_username="@Support_Bot")
click = partial(telegram.click, bot_username=BOT)
FROM_BOT = {"from": {"id": 1, "is_bot": True, "username": BOT}}
TOPIC = {"chat": "supergroup", "message_thread_id": 5, "is_topic_message": True}


def entity(kind, offset, length, **more):
    return {"entities": [{"type": kind, "offset": offset, "length": length, **more}]}


@pytest.mark.parametrize(
    ("text", "fields", "expected"),
    [
        ("hi", {}, False),
        ("\U0001f600 @SUPPORT_bot hi", entity("mention", 3, 12), True),
        ("@support_bot2", entity("mention", 0, 13), False),
        ("@support_bot", entity("code", 0, 12), False),
        ("Support", entity("text_mention", 0, 7, user=FROM_BOT["from"]), True),
        ("/help", entity("bot_command", 0, 5), True),
        ("/help@support_bot", entity("bot_command", 0, 17), True),
        ("/help@other_bot", entity("bot_command", 0, 15), False),
        ("thanks", {"reply_to_message": FROM_BOT}, True),
        ("hi", {"reply_to_message": FROM_BOT | {"forum_topic_created": {"name": "t"}}}, False),
    ],
)
def test_what_counts_as_a_mention_in_a_group(text, fields, expected):
    assert message(telegram_update(text, "group", **fields)).is_mention is expected


def test_a_private_photo_is_a_mention_with_its_files():
    event = message(telegram_update(None, caption="look", photo=[{"file_id": "f"}]))
    assert (event.text, event.is_mention, event.actor) == ("look", True, "7")
    assert event.data["attachments"] == {"photo": [{"file_id": "f"}]}


def test_an_anonymous_admin_is_the_chat():
    update = telegram_update(sender_chat={"id": -5, "type": "supergroup"}, **FROM_BOT)
    assert message(update).actor == "-5"


def test_conversations():
    chat, topic = (message(telegram_update(**f)).conversation for f in ({}, TOPIC))
    assert chat == message(telegram_update(message_thread_id=9)).conversation
    assert [click(telegram_click("t", **f)).conversation for f in ({}, TOPIC)] == [chat, topic]
    other_bot = telegram.message(telegram_update(), bot_username="other").conversation
    assert len({chat, topic, other_bot}) == 3


@pytest.mark.parametrize(
    "update",
    [
        telegram_update(**FROM_BOT),
        telegram_update(None, new_chat_members=[{"id": 8}]),
        {"update_id": 1, "edited_message": telegram_update()["message"]},
        {"update_id": 1, "callback_query": {"id": "1", "from": {"id": 7}, "data": "inline"}},
    ],
)
def test_other_updates_are_neither_message_nor_click(update):
    assert message(update) is click(update) is None


@pytest.fixture
def bot(make_channel):
    channel = make_channel()
    channel.on_message(lambda thread, event: thread.update_state(lambda count: (count or 0) + 1))
    channel.on_action("pay")(lambda thread, action: thread.set_state(len(action.data)))
    return channel


@pytest.fixture
def post(bot):
    view = telegram.webhook_view(bot, secret_token="secret", bot_username=BOT)

    def send(body, secret="secret"):
        headers = {"X-Telegram-Bot-Api-Secret-Token": secret}
        return view(RequestFactory().post("/", body, "application/json", headers=headers))

    return send


def test_the_view_refuses_and_stores_nothing(post, bot, store):
    assert [post(telegram_update(), secret).status_code for secret in ("", "\xe9")] == [403] * 2
    for body in (b"\xff", "[]", "[" * 100_000, {"update_id": 1, "message": {"text": "hi"}}):
        assert post(body).status_code == 400
    assert b"message.chat" in post(telegram_update() | {"message": {"message_id": 1}}).content
    assert store._values == {}
    with pytest.raises(ImproperlyConfigured, match="secret_token"):
        telegram.webhook_view(bot, secret_token="", bot_username=BOT)


def test_an_outage_is_a_503_and_retries_run_once(post, bot, store, monkeypatch):
    def down(*arguments, **options):
        raise StoreUnavailable("down")

    with monkeypatch.context() as patch:
        patch.setattr(store, "acquire_lock", down)
        assert post(telegram_update()).status_code == 503
    assert [post(telegram_update()).status_code for _ in range(2)] == [200] * 2
    assert bot.thread(message(telegram_update()).conversation).state() == 1


def test_a_click_is_answered_and_large_data_fits_a_button(post, bot):
    thread = bot.thread(message(telegram_update()).conversation)
    tokens = thread.approval("pay", "x" * 10_000, choices=["yes"], allowed=[7])
    [[button]] = telegram.buttons(tokens)["inline_keyboard"]
    assert len(button["callback_data"].encode()) <= 64
    answers = [
        json.loads(post(telegram_click(button["callback_data"], u)).content) for u in (8, 7, 7)
    ]
    assert {answer["method"] for answer in answers} == {"answerCallbackQuery"}
    assert [answer.get("text", "")[-8:] for answer in answers] == [" button.", "", "decided."]
    assert thread.state() == 10_000
