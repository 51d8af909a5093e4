"""The code that the chat platform modules share.

A module for another platform needs only these names.
"""

from chat_state.contrib.platforms.downloads import DOWNLOAD_CHUNK_SIZE, fetch, retry_later
from chat_state.contrib.platforms.edits import PlatformEdit
from chat_state.contrib.platforms.payloads import (
    REDELIVERY_WINDOW,
    REFUSALS,
    Shape,
    View,
    parse,
    plain_response,
    store_key,
    webhook,
    without,
)
from chat_state.contrib.platforms.replies import areply_through, reply_through
from chat_state.contrib.platforms.shared_loop import keep_running, run_on_shared_loop
from chat_state.process.offload import run_shielded
from chat_state.process.user_code import call_user
from chat_state.runtime.outlet import MAX_LABEL, Button, CallKind, MakeOutlet, Span
from chat_state.runtime.replies.content import Content, Names, buttons_of
from chat_state.stores.arguments import MAX_SECONDS
from chat_state.stores.ids import digest, new_owner
from chat_state.stores.tokens import is_token, redact

__all__ = [
    "DOWNLOAD_CHUNK_SIZE",
    "MAX_LABEL",
    "MAX_SECONDS",
    "REDELIVERY_WINDOW",
    "REFUSALS",
    "Button",
    "CallKind",
    "Content",
    "MakeOutlet",
    "Names",
    "PlatformEdit",
    "Shape",
    "Span",
    "View",
    "areply_through",
    "buttons_of",
    "call_user",
    "digest",
    "fetch",
    "is_token",
    "keep_running",
    "new_owner",
    "parse",
    "plain_response",
    "redact",
    "reply_through",
    "retry_later",
    "run_on_shared_loop",
    "run_shielded",
    "store_key",
    "webhook",
    "without",
]
