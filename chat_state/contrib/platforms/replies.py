"""``thread.reply`` through an outlet of the caller's choice."""

from chat_state import Thread
from chat_state.runtime.outlet import MakeOutlet
from chat_state.runtime.replies import ReplyRequest
from chat_state.runtime.replies.content import Content, Names


def reply_through(
    outlet: MakeOutlet, thread: Thread, text: Content, buttons: Names, labels: Names, markdown: bool
) -> str:
    """As ``thread.reply``, but through this outlet and not the channel's own."""
    return thread.replies.send(ReplyRequest(text, buttons, labels, markdown, outlet))


async def areply_through(
    outlet: MakeOutlet, thread: Thread, text: Content, buttons: Names, labels: Names, markdown: bool
) -> str:
    """The async twin of ``reply_through``."""
    return await thread.replies.asend(ReplyRequest(text, buttons, labels, markdown, outlet))
