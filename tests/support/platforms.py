"""Slack and Telegram: their payloads and their signatures."""

import hashlib
import hmac
import json
import time
from urllib.parse import urlencode

SIGNING_SECRET = "signing-secret"
BOT = "support_bot"
TOKEN = "cs_" + "t" * 21


def slack_event(text="<@UBOT> hi", kind="message", envelope=None, **event):
    return {
        "type": "event_callback",
        "token": "verification-token",
        "api_app_id": "A1",
        "team_id": "T1",
        "event_id": f"Ev{time.monotonic_ns()}",
        "authorizations": [{"team_id": "T1", "user_id": "UBOT", "is_bot": True}],
        "event": {"type": kind, "channel": "C1", "user": "U1", "ts": "1.000100", "text": text}
        | event,
    } | (envelope or {})


def slack_click(button, user="U1", channel="C1", thread_ts="1.000100", **fields):
    thread = {"thread_ts": thread_ts} if thread_ts else {}
    return {
        "type": "block_actions",
        "token": "verification-token",
        "api_app_id": "A1",
        "team": {"id": "T1"},
        "user": {"id": user, "team_id": "T1"},
        "channel": {"id": channel},
        "container": {"type": "message", "message_ts": "9.0", "channel_id": channel},
        "message": {"ts": "9.0", **thread},
        "response_url": "http://127.0.0.1/secret-response-url",
        "actions": [button | {"block_id": "b", "action_ts": str(time.monotonic_ns())}],
    } | fields


def signed(payload, secret=SIGNING_SECRET):
    """The body and headers with which Slack would send it."""
    body, kind = json.dumps(payload), "application/json"
    if payload.get("type") == "block_actions":
        body, kind = urlencode({"payload": body}), "application/x-www-form-urlencoded"
    now = str(int(time.time()))
    mac = hmac.new(secret.encode(), f"v0:{now}:{body}".encode(), hashlib.sha256).hexdigest()
    headers = {"X-Slack-Request-Timestamp": now, "X-Slack-Signature": f"v0={mac}"}
    return body.encode(), headers | {"Content-Type": kind}


def telegram_post(text="hi", chat="private", **fields):
    person = {"id": 7, "is_bot": False, "first_name": "Test"}
    base = {"message_id": 1, "date": 1, "chat": {"id": 7, "type": chat}, "from": person}
    return base | ({"text": text} if text else {}) | fields


def telegram_update(*arguments, **fields):
    return {"update_id": 1, "message": telegram_post(*arguments, **fields)}


def telegram_click(data, user=7, **fields):
    query = {"id": str(time.monotonic_ns()), "from": {"id": user}, "data": data}
    return {"update_id": 2, "callback_query": query | {"message": telegram_post(**fields)}}
