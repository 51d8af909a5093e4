import pytest
from django.test import RequestFactory

from chat_state.contrib import slack
from chat_state.exceptions import InvalidValue, StoreUnavailable
from chat_state.stores import MemoryStore
from tests.support.platforms import SIGNING_SECRET, signed, slack_click, slack_event

pytestmark = pytest.mark.backends("memory")
[BUTTON] = slack.buttons({"approve": "token"})["elements"]


def test_both_events_of_a_mention_are_one_message_with_no_secret():
    file = {"id": "F1", "name": "a.png", "url_private": "https://files", "permalink_public": "pub"}
    plain = slack.message(slack_event(subtype="file_share", files=[file], channel_type="channel"))
    assert plain == slack.message(slack_event(kind="app_mention", files=[file]))
    assert (plain.is_mention, plain.actor, plain.dedup_ttl) == (True, "U1", 86400)
    assert plain.data["files"] == [{"id": "F1", "name": "a.png", "url_private": "https://files"}]
    assert (plain.data["channel"], plain.data["thread_ts"]) == ("C1", "1.000100")
    assert "verification" not in str(plain.data)
    assert "secret" not in str(slack.click(slack_click(BUTTON)).data)


@pytest.mark.parametrize(
    ("text", "channel", "expected"),
    [("<@UBOT|s> \0\ud800", "C1", True), ("<@UBOT2>", "C1", False), ("hi", "D1", True)],
)
def test_what_counts_as_a_mention(text, channel, expected):
    assert slack.message(slack_event(text, channel=channel)).is_mention is expected


@pytest.mark.parametrize(
    "body",
    [
        slack_event(bot_id="B1"),
        slack_event(user="UBOT"),
        slack_event(subtype="message_changed", user=None),
        slack_event(subtype="message_deleted", user=None),
        slack_event(subtype="channel_join"),
        slack_event(kind="app_mention", edited={"ts": "2"}),
        slack_event(kind="channel_created", channel={"id": "C2"}),
        {"type": "url_verification", "challenge": "x"},
        slack_click(BUTTON | {"type": "static_select"}),
        slack_click(BUTTON, container={"type": "view"}, message={}),
    ],
)
def test_other_payloads_are_neither_message_nor_click(body):
    assert slack.message(body) is slack.click(body) is None


def test_conversations():
    def key(**fields):
        return slack.message(slack_event(**fields)).conversation

    def installed(**install):
        return {"authorizations": [{"user_id": "UBOT", "is_bot": True, **install}]}

    assert key() == key(ts="2.0", thread_ts="1.000100") == key(envelope={"team_id": "TGUEST"})
    assert key() == slack.click(slack_click(BUTTON)).conversation
    direct = slack.click(slack_click(BUTTON, channel="D1", thread_ts=None)).conversation
    assert direct == key(channel="D1") == key(channel="D1", ts="2.0")
    others = [key(ts="2.0"), key(channel="C2"), key(channel="D1", ts="2.0", thread_ts="1.0")]
    others += [key(envelope={"api_app_id": "A2"}), key(envelope=installed(team_id="T2"))]
    assert len({key(), direct, *others}) == 7
    org = {"is_enterprise_install": True}
    in_org = slack.click(slack_click(BUTTON, team=None, enterprise={"id": "E1"}, **org))
    assert in_org.conversation == key(envelope=installed(enterprise_id="E1", **org))


def test_buttons_past_slacks_limits_are_refused():
    for tokens in ({}, {"x" * 76: "t"}, {str(n): "t" for n in range(26)}):
        with pytest.raises(InvalidValue):
            slack.buttons(tokens)


@pytest.fixture
def heard():
    return []


@pytest.fixture
def bot(make_channel, heard):
    channel = make_channel()
    channel.on_mention(lambda thread, message: heard.append(message))
    channel.on_action("pay")(lambda thread, action: heard.append(action.choice))
    return channel


@pytest.fixture(params=[False, True], ids=["bolt's default", "process_before_response"])
def post(bot, api, request):
    bolt = pytest.importorskip("slack_bolt")
    from slack_bolt.adapter.django import SlackRequestHandler
    from slack_sdk import WebClient

    client = WebClient("xoxb-1", base_url=api.url)
    app = bolt.App(
        client=client, signing_secret=SIGNING_SECRET, process_before_response=request.param
    )
    slack.connect(app, bot)

    def send(payload, **signing):
        body, headers = signed(payload, **signing)
        kind = headers.pop("Content-Type")
        return SlackRequestHandler(app).handle(
            RequestFactory().post("/", body, kind, headers=headers)
        )

    return send


@pytest.mark.parametrize("kinds", [("message", "app_mention"), ("app_mention", "message")])
def test_twins_in_either_order_give_one_turn(post, heard, kinds):
    assert [post(slack_event(kind=kind)).status_code for kind in kinds] == [200, 200]
    assert [message.is_mention for message in heard] == [True]


def test_a_retry_after_368_seconds_is_a_duplicate(post, store, heard, monkeypatch):
    post(slack_event())
    later = store.now() + 368
    monkeypatch.setattr(store, "now", lambda: later)
    assert (post(slack_event()).status_code, len(heard)) == (200, 1)


def test_refusals_store_nothing(post, store, heard):
    assert post(slack_event(), secret="wrong").status_code == 401
    malformed = post(slack_event(ts=None))
    assert (malformed.status_code, b"event.ts" in malformed.content) == (400, True)
    assert post(slack_event(subtype="channel_join")).status_code == 200
    assert (heard, store._values) == ([], {})


def test_an_outage_is_a_500_and_the_retry_runs(post, heard, monkeypatch):
    def down(*arguments, **options):
        raise StoreUnavailable("down")

    with monkeypatch.context() as patch:
        patch.setattr(MemoryStore, "acquire_lock", down)
        assert post(slack_event()).status_code == 500
    assert (post(slack_event()).status_code, len(heard)) == (200, 1)


def test_a_refused_clicker_is_told_why(post, bot, api, heard):
    thread = bot.thread(slack.message(slack_event()).conversation)
    tokens = thread.approval("pay", 1, choices=["approve", "deny"], allowed=["U1"])
    approve, deny = slack.buttons(tokens)["elements"]
    for button, user in ((approve, "U2"), (approve, "U1"), (deny, "U1"), (BUTTON, "U1")):
        assert post(slack_click(button, user)).status_code == 200
    told = [(each["user"], each["text"].split()[-1]) for each in api.sent("chat.postEphemeral")]
    assert (heard, told) == (
        ["approve"],
        [("U2", "button."), ("U1", "decided."), ("U1", "expired.")],
    )
