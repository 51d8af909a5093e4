"""The outlet of web chats, and what connects a channel to its pages."""

from collections.abc import Iterable

from django.core.exceptions import ImproperlyConfigured

from chat_state import File, Part
from chat_state.contrib.pages import attachments, feed
from chat_state.contrib.pages.options import Options
from chat_state.runtime.outlet import TranscriptOutlet
from chat_state.runtime.replies.content import MAX_LENGTH, LiveReply
from chat_state.stores.arguments import options_of
from chat_state.stores.records import WEB, Turn


class PageOutlet(TranscriptOutlet):
    """The outlet for web chats. Pages read the transcript, so there is nothing to send."""

    limit, markup = MAX_LENGTH, "markdown"

    def post(self, part: Part) -> None:
        return None

    def draft_changed(self, turn: Turn, name: str, live: LiveReply) -> None:
        feed.hear_piece(turn, name, live)

    def download(self, file: File) -> Iterable[bytes]:
        setup = self.channel.setup
        return attachments.content_of(setup, setup.scope.conversation(self.conversation), file)


def connect(options: Options) -> Options:
    """Send the replies of the channel's web chats to its pages, and return the checked options."""
    channel = options.channel
    if not channel.setup.rules.keeps_transcripts:
        raise ImproperlyConfigured(
            f"A web chat shows its transcript. Give channel {channel.name!r} "
            "StoreConfig(transcripts=TranscriptsConfig())."
        )
    with options_of("web.urls"):
        options = options.checked()
    channel.add_outlet(WEB, PageOutlet)
    feed.watch_turns(channel)
    return options
