import json
import traceback
from functools import partial

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.test import RequestFactory

from chat_state.contrib import telegram
from chat_state.exceptions import ReplyRefused, StoreUnavailable
from chat_state.testing import advance
from tests.support.platform_rules import Refusal
from tests.support.platforms import BOT, TOKEN, telegram_click, telegram_post, telegram_update

pytestmark = [pytest.mark.backends("memory"), pytest.mark.usefixtures("quick_pace")]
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


def test_whoever_writes_as_a_channel_is_no_actor():
    assert message(telegram_update(sender_chat={"id": -5, "type": "channel"})).actor is None


@pytest.mark.parametrize("name", ["web_app_data", "successful_payment", "users_shared"])
def test_what_is_sent_to_the_bot_is_a_mention(name):
    event = message(telegram_update(None, "group", **{name: {"a": 1}}))
    assert (event.is_mention, event.data["attachments"]) == (True, {name: {"a": 1}})


def test_what_is_quoted_and_forwarded_is_kept_without_its_tokens():
    asked = telegram_post("Refund?", reply_markup=telegram.buttons({"yes": TOKEN}))
    context = {"quote": {"text": "Ref"}, "forward_origin": {"type": "user"}, "media_group_id": "g"}
    context |= entity("text_link", 0, 2, url="https://example.com")
    data = message(telegram_update(reply_to_message=asked, **context)).data
    assert data.items() >= context.items() and data["reply_to_message"]["text"] == "Refund?"
    assert TOKEN not in str(data)


def test_direct_messages_to_a_channel_and_business_chats_are_apart(bot, api):
    def direct(user):
        post = telegram_post(direct_messages_topic={"topic_id": user}, **{"from": {"id": user}})
        return {
            "message": post | {"chat": {"id": -9, "type": "supergroup", "is_direct_messages": True}}
        }

    business = {"business_message": telegram_post(business_connection_id="B:1")}
    events = [
        message({"update_id": 1} | each)
        for each in (direct(1), direct(2), business, telegram_update())
    ]
    assert len({event.conversation for event in events if event.is_mention}) == 4
    for event in events:
        telegram.reply(
            bot.thread(event.conversation), telegram.Client("1:a", api_url=api.url), "hi"
        )
    names = ("chat_id", "direct_messages_topic_id", "business_connection_id")
    assert [tuple(map(sent.get, names)) for sent in api.sent("sendMessage")] == [
        *[(-9, 1, None), (-9, 2, None)],
        *[(7, None, "B:1"), (7, None, None)],
    ]


def test_conversations():
    chat, topic = (message(telegram_update(**f)).conversation for f in ({}, TOPIC))
    assert chat == message(telegram_update(message_thread_id=9)).conversation
    assert [click(telegram_click(TOKEN, **f)).conversation for f in ({}, TOPIC)] == [chat, topic]
    other_bot = telegram.message(telegram_update(), bot_username="other").conversation
    assert len({chat, topic, other_bot}) == 3


@pytest.mark.parametrize(
    "update",
    [
        telegram_update(**FROM_BOT),
        telegram_update(is_automatic_forward=True, sender_chat={"id": -5, "type": "channel"}),
        telegram_update(None, passport_data={"data": []}),
        telegram_update(ephemeral_message_id=4),
        telegram_update(business_connection_id="B", **{"from": {"id": 8}}),
        telegram_click("page:2"),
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
def post(bot, api):
    client = telegram.Client(" 1:a\n", api_url=api.url)

    def send(body, secret="secret", to=bot):
        view = telegram.webhook_view(to, secret_token="secret", bot_username=BOT, client=client)
        headers = {"X-Telegram-Bot-Api-Secret-Token": secret}
        return view(RequestFactory().post("/", body, "application/json", headers=headers))

    return send


def test_the_view_refuses_and_stores_nothing(post, bot, store):
    assert [post(telegram_update(), secret).status_code for secret in ("", "\xe9")] == [403] * 2
    for body in (b"\xff", "[]", "1", "[" * 100_000):
        assert post(body).status_code == 400
    malformed = post(telegram_update() | {"message": {"message_id": 1}})
    assert (malformed.status_code, b"message.chat" in malformed.content) == (200, True)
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


def test_a_blocked_bot_does_not_hold_up_the_chat(post, bot, api):
    client = telegram.Client("1:a", api_url=api.url)
    bot.on_mention(lambda thread, event: telegram.reply(thread, client, "hi"))
    api.script["sendMessage"] = [Refusal(502, "Bad Gateway"), Refusal(403, "bot was blocked")]
    assert [post(telegram_update()).status_code for _ in range(2)] == [503, 200]
    assert "blocked" in bot.failed()[0].error


def test_a_handler_that_always_raises_stops_holding_up_the_chat(post, bot):
    bot.on_mention(lambda thread, event: 1 / 0)
    for _ in range(5):
        with pytest.raises(ZeroDivisionError):
            post(telegram_update())
    assert post(telegram_update()).status_code == 200


def test_a_click_on_a_stub_needs_only_its_chat(post, bot):
    thread = bot.thread(f"telegram:{BOT}:77:5")
    [token] = thread.approval("pay", "abc", choices=["yes"], allowed=[7]).values()
    for chat, date, expected in ((7, 0, None), (77, 1, None), (77, 0, 3)):
        update = telegram_click(token)
        stub = {"chat": {"id": chat, "type": "supergroup"}, "message_id": 1, "date": date}
        update["callback_query"]["message"] = stub
        post(update)
        assert thread.state() == expected


def test_only_an_admin_clicks_for_an_anonymous_one(post, bot, api):
    group, tokens, api.admins = {"id": -5, "type": "supergroup"}, [], [8]
    bot.on_mention(lambda t, event: tokens.extend(t.approval("pay", "abc", choices=["y"]).values()))
    asked = telegram_post("/pay", sender_chat=group, **entity("bot_command", 0, 4)) | {
        "chat": group
    }
    post({"update_id": 1, "message": asked})
    for user, expected in ((7, None), (8, 3)):
        update = telegram_click(tokens[0], user)
        update["callback_query"]["message"]["chat"] = group
        post(update)
        assert bot.thread(f"telegram:{BOT}:-5").state() == expected


@pytest.mark.parametrize("decorator", ["on_message", "on_mention"])
@pytest.mark.parametrize("chat", ["private", "group"])
def test_an_album_is_one_turn(post, make_bot, chat, decorator):
    bot, turns = make_bot(name="albums", debounce=60), []
    getattr(bot, decorator)(lambda thread, event: turns.append([*event.earlier, event]))
    caption = {"caption": "/see", "caption_entities": entity("bot_command", 0, 4)["entities"]}
    for n, more in enumerate([caption, {}, {}], 1):
        post(
            telegram_update(None, chat, message_id=n, photo=[n], media_group_id="g", **more), to=bot
        )
    advance(bot, 60)
    assert [[each.data["attachments"]["photo"] for each in turn] for turn in turns] == [
        [[1], [2], [3]]
    ]


def test_a_wrong_token_is_refused_without_being_shown():
    with pytest.raises(ImproperlyConfigured, match="BotFather") as raised:
        telegram.Client("12:se cret")
    assert "cret" not in str(raised.value)


MEMBER = {"message_id": 3, "from": {"id": 9, "first_name": "Ann"}, "text": "Wo ist\nes?"}
LINK = {"type": "text_link", "offset": 2, "length": 2, "url": "https://a.test/"}


@pytest.mark.parametrize(
    ("text", "fields", "seen"),
    [
        ("\U0001f600it!", {"entities": [LINK]}, "\U0001f600it (https://a.test/)!"),
        (None, {"location": {"latitude": 1.5, "longitude": 2}}, "[location: 1.5, 2]"),
        (None, {"contact": {"first_name": "Bo", "phone_number": "+1"}}, "[contact: Bo, +1]"),
        (None, {"poll": {"question": "Tea?", "options": [{"text": "no"}]}}, "[poll: Tea?, no]"),
    ],
)
def test_the_text_has_what_people_see(text, fields, seen):
    assert message(telegram_update(text, **fields)).text == seen


@pytest.mark.parametrize(
    ("fields", "quoted"),
    [
        ({"reply_to_message": MEMBER}, ("3", "9", "Wo ist\nes?")),
        ({"reply_to_message": MEMBER, "quote": {"text": "ist"}}, ("3", "9", "ist")),
        ({"external_reply": {"message_id": 3}, "quote": {"text": "far"}}, ("unknown", None, "far")),
        ({"reply_to_message": MEMBER | {"sender_business_bot": FROM_BOT["from"]}}, None),
        ({"external_reply": {}, "quote": {"text": "far"}}, ("unknown", None, "far")),
        ({"external_reply": "x"}, None),
        ({"reply_to_message": FROM_BOT | {"text": "Refund?"}}, None),
        ({"reply_to_message": MEMBER | {"forum_topic_created": {"name": "t"}}}, None),
    ],
)
def test_what_is_replied_to_is_the_quote(fields, quoted):
    quote = (reply := message(telegram_update("Why?", **fields))).quote
    assert (reply.text, quote and (quote.id, quote.actor, quote.text)) == ("Why?", quoted)


def test_an_export_leaves_out_what_a_failed_turn_replies_to(make_channel):
    bot = make_channel()
    bot.on_message(lambda thread, message: 1 / 0)
    update = telegram_update("Why?", reply_to_message=MEMBER, quote={"text": "Wo ist"})
    with pytest.raises(ZeroDivisionError):
        bot.dispatch(message(update))
    exported = str(bot.export_user("telegram:7"))
    assert "Why?" in exported and "chat_id" in exported and "Wo ist" not in exported


def test_the_photo_that_is_replied_to_is_among_the_quotes_files():
    replied = MEMBER | {"text": None, "photo": [{"file_id": "F1"}]}
    reply = message(telegram_update("What is it?", reply_to_message=replied))
    assert (reply.files, [file.reference for file in reply.quote.files]) == ((), ["F1"])


def test_a_server_of_ones_own_gives_files_from_its_folder(api, tmp_path):
    client = telegram.Client("1:secret", api_url=api.url)
    (folder := tmp_path / "1:secret").mkdir()
    (folder / "a").write_bytes(b"photo"), (tmp_path / "b").write_bytes(b"other")
    api.paths |= {"a": f"{folder}/a", "outside": f"{folder}/../b", "absent": f"{folder}/c"}
    assert b"".join(client.download("a")) == b"photo"
    for file_id in ("outside", "absent"):
        with pytest.raises(ReplyRefused, match="folder") as refusal:
            b"".join(client.download(file_id))
        assert "secret" not in "".join(traceback.format_exception(refusal.value)[-1:])
        assert refusal.value.__context__ is None
