import asyncio

from chat_sdk import Chat
from chat_sdk.adapters.slack import create_slack_adapter
from chat_sdk.adapters.slack.types import SlackAdapterConfig
from chat_sdk.types import ChatConfig
from django.conf import settings
from django.urls import path

from chat_state.contrib.chat_sdk import DjangoStateAdapter, webhook_view
from chat_state.exceptions import StoreUnavailable
from chat_state.stores import MemoryStore
from tests.project.bots import tape
from tests.support.platforms import SIGNING_SECRET


class Down(MemoryStore):
    def is_subscribed(self, *arguments):
        raise StoreUnavailable("down")

    get = set_if_absent = is_subscribed


async def answer(thread, message, context=None):
    tape.add("start")
    while not tape.read("go"):  # noqa: ASYNC110
        await asyncio.sleep(0.02)
    await thread.set_state({"answered": True})
    await thread.post("hello")


def view(store):
    secrets = {"bot_token": "xoxb-1", "signing_secret": SIGNING_SECRET, "bot_user_id": "UBOT"}
    slack = create_slack_adapter(SlackAdapterConfig(api_url=settings.SLACK_API_URL, **secrets))
    chat = Chat(ChatConfig({"slack": slack}, DjangoStateAdapter(store), "bot"))
    chat.on_mention(answer)
    return webhook_view(chat, "slack")


urlpatterns = [path("slack", view("default")), path("down", view(Down()))]
