"""A conversation as a browser reads and changes it, in no particular protocol.

The routes and protocols of ``contrib.web`` need only these names.
"""

from chat_state.contrib.pages.attachments import PICTURES, Attachment, headers_for
from chat_state.contrib.pages.chat import (
    Answers,
    Incoming,
    ShortList,
    WebChat,
    answer_to,
    answer_with,
    asked_in,
    current_answer,
    open_calls,
)
from chat_state.contrib.pages.encoder import Encoder, Event
from chat_state.contrib.pages.feed import Reader
from chat_state.contrib.pages.following import (
    FAILED,
    RECONNECT,
    STOPPED,
    AnswerPiece,
    AppendOnlyEncoder,
    Buttons,
    CallPiece,
    Extra,
    FindAnswer,
    Text,
    pieces_of,
)
from chat_state.contrib.pages.identity import conversation, signed_in, visitor
from chat_state.contrib.pages.markup import Node, Settled, blocks_of, blocks_of_draft
from chat_state.contrib.pages.options import Identify, MakeContext, Options
from chat_state.contrib.pages.outlet import connect
from chat_state.contrib.pages.past_chats import chats_of, name_of
from chat_state.contrib.pages.refusals import Refused
from chat_state.contrib.pages.site import Visit, route, session
from chat_state.contrib.pages.streams import IDLE_LIFE, respond
from chat_state.contrib.pages.view import (
    UNDER_WAY,
    BotMessage,
    NewerDrafts,
    Progress,
    State,
    UserMessage,
    View,
)

__all__ = [
    "FAILED",
    "IDLE_LIFE",
    "PICTURES",
    "RECONNECT",
    "STOPPED",
    "UNDER_WAY",
    "AnswerPiece",
    "Answers",
    "AppendOnlyEncoder",
    "Attachment",
    "BotMessage",
    "Buttons",
    "CallPiece",
    "Encoder",
    "Event",
    "Extra",
    "FindAnswer",
    "Identify",
    "Incoming",
    "MakeContext",
    "NewerDrafts",
    "Node",
    "Options",
    "Progress",
    "Reader",
    "Refused",
    "Settled",
    "ShortList",
    "State",
    "Text",
    "UserMessage",
    "View",
    "Visit",
    "WebChat",
    "answer_to",
    "answer_with",
    "asked_in",
    "blocks_of",
    "blocks_of_draft",
    "chats_of",
    "connect",
    "conversation",
    "current_answer",
    "headers_for",
    "name_of",
    "open_calls",
    "pieces_of",
    "respond",
    "route",
    "session",
    "signed_in",
    "visitor",
]
