import asyncio
from concurrent.futures import ThreadPoolExecutor
from copy import copy

import pytest

from chat_state.contrib import slack
from chat_state.exceptions import InvalidValue, PlatformUnavailable, ReplyRefused, StoreUnavailable
from chat_state.stores import MemoryStore
from tests.support.platform_rules import Refusal
from tests.support.platforms import SIGNING_SECRET, TOKEN, signed, slack_click, slack_event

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
        {"command": "/refund", "text": "42", "team_id": "T1"},
        slack_click({"type": "button", "action_id": "report", "value": "bug"}),
        slack_click(BUTTON | {"type": "static_select"}),
        slack_click(BUTTON, container={"type": "view"}, message={}),
    ],
)
def test_other_payloads_are_neither_message_nor_click(body):
    assert slack.message(body) is slack.click(body) is None


def test_a_forward_reaches_the_handler_with_its_files_and_no_secret():
    file = {"id": "F1", "name": "log.txt", "permalink_public": "pub_secret"}
    share = {"is_share": True, "text": "It is\n<@UBOT> down", "files": [file], "author_id": "U2"}
    preview = {"text": "A page", "blocks": [slack.buttons({"yes": TOKEN})]}
    event = slack.message(slack_event("", attachments=[share, preview]))
    assert (event.text, event.is_mention) == ("> It is\n> <@UBOT> down", False)
    assert event.data["files"] == [{"id": "F1", "name": "log.txt"}]
    assert event.data["attachments"][0]["author_id"] == "U2"
    assert "pub_secret" not in str(event.data) and TOKEN not in str(event.data)
    assert slack.message(slack_event("Why?", attachments=[share])).text.startswith("Why?\n> It")


@pytest.mark.parametrize(
    "block",
    [
        {"type": "file", "file_id": "F1", "file": {"id": "F1", "name": "a.png"}},
        {"type": "image", "slack_file": {"id": "F1"}},
        {"type": "rich_text", "elements": [{"elements": [{"type": "file", "file_id": "F1"}]}]},
    ],
)
def test_a_file_that_is_only_in_the_blocks(block):
    event = slack.message(slack_event(kind="app_mention", blocks=[block]))
    assert [file["id"] for file in event.data["files"]] == ["F1"]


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


def test_our_token_on_a_button_of_the_users_own_is_a_click():
    assert slack.click(slack_click({"action_id": "own", "value": TOKEN})).token == TOKEN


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


@pytest.fixture(params=["bolt's default", "process_before_response", "AsyncApp"])
def post(bot, api, request):
    bolt = pytest.importorskip("slack_bolt")
    options = {"signing_secret": SIGNING_SECRET}
    if is_async := request.param == "AsyncApp":
        pytest.importorskip("aiohttp")
        from slack_bolt.async_app import AsyncApp, AsyncBoltRequest
        from slack_sdk.web.async_client import AsyncWebClient

        app = AsyncApp(client=AsyncWebClient("xoxb-1", base_url=api.url), **options)
    else:
        from slack_sdk import WebClient

        options["process_before_response"] = request.param == "process_before_response"
        client = WebClient("xoxb-1", base_url=api.url)
        app = bolt.App(client=client, token_verification_enabled=False, **options)
    slack.connect(app, bot)

    def send(payload, **signing):
        body, headers = signed(payload, **signing)
        if is_async:
            return asyncio.run(
                app.async_dispatch(AsyncBoltRequest(body=body.decode(), headers=headers))
            )
        return app.dispatch(bolt.BoltRequest(body=body.decode(), headers=headers))

    return send


@pytest.mark.parametrize("kinds", [("message", "app_mention"), ("app_mention", "message")])
def test_twins_in_either_order_give_one_turn(post, heard, kinds):
    assert [post(slack_event(kind=kind)).status for kind in kinds] == [200, 200]
    assert [message.is_mention for message in heard] == [True]


def test_a_retry_after_368_seconds_is_a_duplicate(post, store, heard, monkeypatch):
    post(slack_event())
    later = store.now() + 368
    monkeypatch.setattr(store, "now", lambda: later)
    assert (post(slack_event()).status, len(heard)) == (200, 1)


def test_refusals_store_nothing(post, store, heard):
    assert post(slack_event(), secret="wrong").status == 401
    malformed = post(slack_event(ts=None))
    assert (malformed.status, "event.ts" in malformed.body) == (400, True)
    assert post(slack_event(subtype="channel_join")).status == 200
    assert (heard, store._values) == ([], {})


def test_an_outage_is_a_500_and_the_retry_runs(post, heard, monkeypatch):
    def down(*arguments, **options):
        raise StoreUnavailable("down")

    with monkeypatch.context() as patch:
        patch.setattr(MemoryStore, "acquire_lock", down)
        assert post(slack_event()).status == 500
    assert (post(slack_event()).status, len(heard)) == (200, 1)


def test_a_refused_clicker_is_told_why(post, bot, api, heard):
    thread = bot.thread(slack.message(slack_event()).conversation)
    tokens = thread.approval("pay", 1, choices=["approve", "deny"], allowed=["U1"])
    approve, deny = slack.buttons(tokens)["elements"]
    for button, user in ((approve, "U2"), (approve, "U1"), (deny, "U1"), (BUTTON, "U1")):
        assert post(slack_click(button, user)).status == 200
    told = [(each["user"], each["text"].split()[-1]) for each in api.sent("chat.postEphemeral")]
    assert (heard, told) == (
        ["approve"],
        [("U2", "button."), ("U1", "decided."), ("U1", "expired.")],
    )


def test_one_send_with_two_timestamps_is_one_turn(post, heard):
    for ts, send in (("1.0", "a"), ("2.0", "a"), ("3.0", "b")):
        assert post(slack_event(ts=ts, client_msg_id=send)).status == 200
    assert [message.data["ts"] for message in heard] == ["1.0", "3.0"]


def test_two_installations_in_a_shared_channel_have_one_conversation(post, bot, heard):
    def through(team, **event):
        installs = [{"team_id": team, "user_id": "UBOT", "is_bot": True}]
        envelope = {"authorizations": installs, "is_ext_shared_channel": "channel" not in event}
        post(slack_event(envelope=envelope, **event))

    through("T1"), through("T2", kind="app_mention"), through("T2", ts="2.0", thread_ts="1.000100")
    through("T1", channel="C2"), through("T2", channel="C2")
    shared = "slack:A1:T1:C1:1.000100"
    assert [(message.conversation[:14], message.data["team_id"]) for message in heard] == [
        *[(shared[:14], "T1"), (shared[:14], "T2")],
        *[("slack:A1:T1:C2", "T1"), ("slack:A1:T2:C2", "T2")],
    ]
    tokens = bot.thread(shared).approval("pay", 1, choices=["yes"], allowed=["U1"])
    post(slack_click(slack.buttons(tokens)["elements"][0], team={"id": "T2"}))
    assert heard[-1] == "yes"


def test_a_click_on_an_ephemeral_message_needs_only_its_channel(post, bot, heard):
    tokens = bot.thread("slack:A1:T1:C1:1.0").approval("pay", 1, choices=["yes"], allowed=["U1"])
    where = {"container": {"message_ts": "9.0", "is_ephemeral": True}, "message": {}}
    for channel, expected in (("C", []), ("C1", ["yes"])):
        post(slack_click(slack.buttons(tokens)["elements"][0], channel=channel, **where))
        assert heard == expected


def test_a_failed_authorization_is_sent_again(post, api, heard):
    api.script["auth.test"] = [Refusal(500, "internal_error")]
    assert ([post(slack_event()).status for _ in range(2)], len(heard)) == ([503, 200], 1)
    assert post({"type": "url_verification", "challenge": "x"}).status == 200


def test_buttons_are_replaced_though_the_handler_does_not_reply(post, bot, api):
    from slack_sdk import WebClient

    thread = bot.thread(slack.message(slack_event()).conversation)
    tokens = thread.approval("pay", 1, choices=["yes"], allowed=["U1"])
    slack.reply(thread, WebClient("xoxb-1", base_url=api.url), "Pay?", buttons=tokens)
    post(slack_click(slack.buttons(tokens)["elements"][0]))
    assert api.chat() == ["Pay?\n\nDecided: yes"]


def test_text_is_as_people_see_it():
    cells = [[{"type": "raw_text", "text": text} for text in row] for row in ("ab", "12")]
    cells[0][0] = {"type": "rich_text", "elements": [{"elements": [{"text": "a"}]}]}
    table = {"blocks": [{"type": "table", "rows": cells}]}
    event = slack.message(slack_event("a &lt; b &amp;lt; &lt;@UBOT&gt;", attachments=[table]))
    assert (event.text, event.is_mention) == ("a < b &lt; <@UBOT>\na | b\n1 | 2", False)
    others = [table | {"is_share": True}, table | {"from_url": "https://a.test"}]
    odd = [{"type": "table", "rows": rows} for rows in (5, [5, None])]
    event = slack.message(slack_event("x", attachments=others, blocks=odd))
    assert event.text == "x\n> a | b\n> 1 | 2"


@pytest.mark.parametrize("is_told", [True, False])
def test_no_answer_stays_in_the_channel_when_its_thread_is_deleted(post, bot, api, is_told):
    event = slack_event()
    gone = {"subtype": "message_deleted", "deleted_ts": "1.000100", "ts": "2.0"}
    post(event), api.deleted_threads.append("1.000100")
    if is_told:
        post(slack_event(user=None, previous_message=event["event"], **gone))
    with pytest.raises(ReplyRefused, match="thread"):
        bot.thread(slack.message(event).conversation).reply("**Private**", markdown=True)
    assert (api.chat(), len(api.sent("chat.postMessage"))) == ([], int(not is_told))


def test_a_message_stands_in_once_slack_has_ended_its_status_call(post, bot, api):
    def slow():
        api.sent("chat.postMessage", 1)
        yield "Done"

    api.script["assistant.threads.setStatus"] = [Refusal(400, "method_deprecated")] * 9
    bot.thread(slack.message(slack_event()).conversation).reply(slow())
    assert "Working" in api.sent("chat.postMessage")[0]["text"] and api.chat() == ["Done"]


@pytest.fixture(params=["App", "AsyncApp"])
def installations(bot, api, tmp_path, request):
    """An app for many workspaces, whose token in T1 is about to expire."""
    from slack_bolt import App
    from slack_bolt.async_app import AsyncApp
    from slack_bolt.oauth.async_oauth_settings import AsyncOAuthSettings
    from slack_bolt.oauth.oauth_settings import OAuthSettings
    from slack_sdk import WebClient
    from slack_sdk.oauth.installation_store import FileInstallationStore, Installation
    from slack_sdk.web.async_client import AsyncWebClient

    kept = FileInstallationStore(base_dir=str(tmp_path))
    token = {"bot_token": "old", "bot_refresh_token": "r1", "bot_token_expires_in": 60}
    kept.save(Installation(team_id="T1", user_id="U1", bot_id="B1", bot_user_id="UBOT", **token))
    app, settings, client = {
        "App": (App, OAuthSettings, WebClient),
        "AsyncApp": (AsyncApp, AsyncOAuthSettings, AsyncWebClient),
    }[request.param]
    oauth = settings(client_id="1", client_secret="2", installation_store=kept)
    options = {"signing_secret": SIGNING_SECRET, "client": client(base_url=api.url)}
    slack.connect(app(oauth_settings=oauth, **options), bot)
    return kept


def test_a_refresh_token_is_spent_once(installations, bot, api, monkeypatch):
    def found_before_the_refresh(**where):
        return copy(old)

    old = installations.find_installation(enterprise_id=None, team_id="T1")
    monkeypatch.setattr(installations, "find_installation", found_before_the_refresh)
    monkeypatch.setattr(installations, "save", lambda installation: None)
    with ThreadPoolExecutor(3) as pool:
        [*pool.map(lambda name: bot.thread(f"slack:A1:T1:{name}").reply("Hi"), "ABC")]
    assert [each["refresh_token"] for each in api.sent("oauth.v2.access")] == ["r1"]
    assert [each["token"] for each in api.sent("chat.postMessage")] == ["new"] * 3


def test_a_reply_to_a_workspace_that_has_uninstalled_fails_at_once(installations, bot, api):
    with pytest.raises(ReplyRefused, match="not installed"):
        bot.thread("slack:A1:T2:C1").reply("Hi")
    for method in ("auth.test", "chat.postMessage"):
        api.script[method] = [Refusal(400, "account_inactive"), Refusal(500, "internal_error")]
    for error in (ReplyRefused, PlatformUnavailable):
        with pytest.raises(error):
            bot.thread("slack:A1:T1:C1").reply("Hi")


def test_a_post_that_landed_in_the_channel_is_deleted_also_after_an_outage(post, bot, api):
    thread = bot.thread(slack.message(slack_event()).conversation)
    api.deleted_threads.append("1.000100")
    api.script["chat.delete"] = [Refusal(500, "internal_error")]
    for error in (PlatformUnavailable, ReplyRefused, ReplyRefused):
        with pytest.raises(error):
            thread.reply("Private")
    assert (api.chat(), len(api.sent("chat.postMessage"))) == ([], 1)


def test_deleting_the_second_copy_of_a_send_leaves_its_thread(post, bot, api):
    first, second = (slack_event(ts=ts, client_msg_id="a") for ts in ("1.0", "2.0"))
    gone = {"subtype": "message_deleted", "deleted_ts": "2.0", "ts": "3.0"}
    (
        post(first),
        post(second),
        post(slack_event(user=None, previous_message=second["event"], **gone)),
    )
    bot.thread(slack.message(first).conversation).reply("Hi")
    assert api.chat() == ["Hi"]


def test_a_function_of_ones_own_finds_the_token(bot, api):
    from slack_bolt import App
    from slack_bolt.authorization import AuthorizeResult
    from slack_sdk import WebClient

    def authorize(team_id, client):
        found = client.auth_test(token="own")
        return AuthorizeResult.from_auth_test_response(auth_test_response=found, bot_token="own")

    client = WebClient(base_url=api.url)
    slack.connect(App(signing_secret=SIGNING_SECRET, authorize=authorize, client=client), bot)
    api.script["auth.test"] = [Refusal(500, "internal_error")]
    with pytest.raises(PlatformUnavailable):
        bot.thread("slack:A1:T1:C1").reply("Hi")
    bot.thread("slack:A1:T1:C1").reply("Hi")
    assert [each["token"] for each in api.sent("chat.postMessage")] == ["own"]
