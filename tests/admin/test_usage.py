import pytest
from django.utils.html import strip_tags

from chat_state import Budget

pytestmark = pytest.mark.backends("sqlite", "redis")
PAGE = "/admin/chat_state/usage/"


def test_it_shows_each_grouping_to_those_who_may_see_it(make_channel, admin_client, client):
    make_channel("other")
    thread = make_channel().thread("c", user_id="<b>ann")
    thread.record_usage("openai:gpt-4o", input_tokens=1_000_000), thread.record_usage("own")
    for by, name in ("user", "&lt;b&gt;ann"), ("model", "openai:gpt-4o"), ("day", "<rect"):
        page = admin_client.get(PAGE, {"channel": "bot", "by": by, "days": "x"}).text
        assert name in page and "$2.5000" in page and "1 with no price" in page
    assert "$2.5" not in admin_client.get(PAGE, {"channel": "bot", "user_id": "bob"}).text
    assert "$2.5" not in admin_client.get(PAGE).text and client.get(PAGE).status_code == 302


def test_it_shows_who_has_spent_each_budget_today(make_channel, admin_client):
    bot = make_channel(budgets=[Budget(per="user", cost=2), Budget(per="channel", tokens=3000)])

    def budgets():
        page = admin_client.get(PAGE, {"channel": "bot"}).text.partition("today for")[2]
        return " ".join(strip_tags(page.partition("</table>")[0]).split())

    bot.thread("c", user_id="bob").record_usage("own", input_tokens=1000, cost=1)
    assert budgets() == "each user $2.0000 - - the channel - 3,000 -"
    bot.thread("c", user_id="<b>ann").record_usage("own", input_tokens=2000, cost=2)
    assert budgets() == "each user $2.0000 - &lt;b&gt;ann the channel - 3,000 everyone"
    for user_id in (None, *"abcdefghijk"):
        bot.thread("c", user_id=user_id).record_usage("own", cost=3)
    assert "j, people with no user and 2 more" in budgets()
