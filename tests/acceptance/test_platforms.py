"""The example bot on Slack and Telegram: gunicorn with two workers, and a slow handler."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from chat_state.testing.helpers import wait_until
from tests.support import sites
from tests.support.platform_rules import Refusal
from tests.support.platforms import (
    BOT,
    SIGNING_SECRET,
    signed,
    slack_click,
    slack_event,
    telegram_click,
    telegram_update,
)
from tests.support.servers import Postgres, Redis

WEB = "example_project.wsgi"


@pytest.mark.parametrize(
    ("state_in", "delivery"), [("postgres", "celery"), ("redis", "background")]
)
@pytest.mark.quick_for(["celery"])
def test_one_reply_in_order_and_one_refund(example, children, api, state_in, delivery):
    pytest.importorskip("slack_bolt")
    pytest.importorskip("celery")
    with sites.need(Postgres)() as postgres, sites.need(Redis)() as redis:
        env, manage = example(
            DATABASE_URL=postgres.url,
            CELERY_BROKER_URL=redis.url * (delivery == "celery"),
            REDIS_URL=redis.url[:-1] + "1" if state_in == "redis" else "",
            THINKING_SECONDS="0.1",
            SLACK_API_URL=api.url,
            SLACK_BOT_TOKEN="xoxb-1",
            SLACK_SIGNING_SECRET=SIGNING_SECRET,
            TELEGRAM_API_URL=api.url,
            TELEGRAM_BOT_TOKEN="1:token",
            TELEGRAM_BOT_USERNAME=BOT,
            TELEGRAM_SECRET_TOKEN="secret",
        )
        site = sites.gunicorn(children, WEB, env, "-w", "2")

        def slack(payload):
            return sites.fetch(f"{site}slack/", *signed(payload))[0]

        def telegram(update):
            headers = {"X-Telegram-Bot-Api-Secret-Token": "secret"}
            return sites.fetch(f"{site}telegram/", json.dumps(update).encode(), headers)[0]

        def together(send, *payloads):
            with ThreadPoolExecutor() as pool:
                assert set(pool.map(send, payloads)) == {200}

        api.script["chat.postMessage"] = [Refusal(429, "ratelimited"), "lost"]
        api.script["sendMessage"] = [Refusal(502, "Bad Gateway")]
        kinds = ("message", "app_mention") * 2
        together(slack, *(slack_event("<@UBOT> refund 42", kind) for kind in kinds))
        together(telegram, *[telegram_update("refund 7")] * 2)
        if delivery == "celery":
            sites.celery(children, "example_project", env, *sites.WORKER, "-c", "2")

        def ends_with(*expected):
            wait_until(
                lambda: (
                    sorted(text[-24:] for text in api.chat()) == sorted(e[-24:] for e in expected)
                ),
                90,
            )

        ends_with(*(f"refund (order: {order})?[Approve][Deny]" for order in (42, 7)))
        on_telegram, on_slack = sorted(api.messages.values(), key=lambda each: "blocks" in each)
        approve = on_slack["blocks"][1]["elements"][0]
        together(slack, slack_click(approve), slack_click(approve))
        [[button, _]] = on_telegram["reply_markup"]["inline_keyboard"]
        together(telegram, *(telegram_click(button["callback_data"]) for _ in range(2)))
        assert slack(slack_event("<!channel>", ts="2.0", user="U2", thread_ts="1.000100")) == 200
        decided = (f"(order: {order})?\n\nDecided: Approve" for order in (42, 7))
        paid = (f"Order {order} is refunded." for order in (42, 7))
        ends_with(*decided, *paid, "that is all that I can make of it.")
        assert len(api.sent("chat.postEphemeral")) == 1
        assert (sum(text.endswith("Decided: Approve") for text in api.chat()), api.pings) == (2, [])
        refunds = json.loads(manage("dumpdata", "support.Refund"))
        assert sorted(refund["fields"]["order"] for refund in refunds) == ["42", "7"]

        (postgres if state_in == "postgres" else redis).stop()
        assert (slack(slack_event(ts="4.0")), telegram(telegram_update(message_id=2))) == (500, 503)
