"""All that a channel stores. ``records`` says what each field means, and ``schema`` each term."""

from typing import Any

from chat_state.stores import records
from chat_state.stores.schema import Index, Kind

_IN_CONVERSATION = ("conversation_ref",)

HEAD = Kind(
    "head",
    records.Head,
    "Conversation",
    {"due": Index(("scope",), "due_at"), "expiry": Index(order="expires_at")},
    extra_fields={"id": "", "scope": "", "channel": "", "key": ""},
    text=("channel", "key"),
    one_per_conversation=True,
    expires_if=(("unfinished", "=", 0), ("due_at", "=", None), ("staff_ref", "=", "")),
    uses_ttl=True,
    swept_as="conversations",
)

TURN = Kind(
    "turns",
    records.Turn,
    "Turn",
    {
        "queue": Index(_IN_CONVERSATION, "position", has_no_ties=True),
        "due": Index(_IN_CONVERSATION, "due_at"),
        "status": Index(("scope", "status"), "queued_at"),
        "wait_queue": Index(("wait_queue",), "arrival", lists_groups=True),
        "subject": Index(("subject_ref",)),
        "user": Index(("user_ref",)),
        "conversation": Index(_IN_CONVERSATION),
        "expiry": Index(order="expires_at"),
    },
    extra_fields={"payload": "", "first_started_at": None},
    content=("payload", "error"),
    text=("owner", "error", "tenant", "service"),
    derived={"due_at": ("lease_until", "ready_at"), "arrival": ("arrived_at", "queued_at")},
    columns={"wait_queue": "line"},
)

STEP = Kind(
    "steps",
    records.Step,
    "TurnStep",
    {"parent": Index(("turn_id",))},
    extra_fields={"turn_id": ""},
    content=("value",),
    parent=TURN,
)

CHUNK = Kind(
    "chunks",
    records.Chunk,
    "ReplyChunk",
    {"parent": Index(("turn_id",))},
    extra_fields={"turn_id": ""},
    content=("value",),
    parent=TURN,
)

FINISHED_EVENT = Kind(
    "receipt",
    records.FinishedEvent,
    "FinishedEvent",
    {"expiry": Index(order="expires_at")},
    uses_ttl=True,
    swept_as="events",
)

SLOTS = Kind(
    "slots",
    records.TenantSlots,
    "TenantSlots",
    {"expiry": Index(order="expires_at")},
    uses_ttl=True,
    swept_as="events",
)

STATE = Kind(
    "state",
    records.State,
    "ThreadState",
    {"channel": Index(("scope",))},
    content=("value",),
    text=("channel", "key"),
    one_per_conversation=True,
)

SUBSCRIPTION = Kind(
    "subscribed",
    records.Subscription,
    "Subscription",
    {"channel": Index(("scope",))},
    text=("channel", "key"),
    one_per_conversation=True,
)

CHAT = Kind(
    "chats",
    records.StoredChat,
    "Chat",
    {
        "latest": Index(("scope",), "updated_at", lists_groups=True),
        "user": Index(("user_ref",), "updated_at"),
        "web": Index(("web_ref",), "updated_at"),
        "staff": Index(("scope",), "staff_since"),
    },
    content=("title", "staff_reason"),
    text=("channel", "key", "user_id", "tenant", "title", "staff_reason", "assignee"),
    one_per_conversation=True,
)

FILE = Kind(
    "files",
    records.StoredFile,
    "File",
    {
        "conversation": Index(_IN_CONVERSATION),
        "actor": Index(("actor_ref",), "created_at"),
        "due": Index(order="kept_until"),
    },
    content=("name", "media_type", "secret"),
    text=("name", "media_type", "path", "secret"),
)

FILE_PIECE = Kind(
    "pieces",
    records.FilePiece,
    "FilePiece",
    {"parent": Index(("file_id",))},
    extra_fields={"file_id": ""},
    content=("value",),
    parent=FILE,
)

OWNER = Kind(
    "owners",
    records.Owner,
    "ConversationOwner",
    {
        "channel": Index(("scope",), lists_groups=True),
        "user": Index(("user_ref",)),
        "conversation": Index(_IN_CONVERSATION),
    },
)

ACTION = Kind(
    "actions",
    records.StoredAction,
    "Action",
    {
        "channel": Index(("scope",)),
        "staff": Index(("scope",), "staff_since"),
        "summaries": Index(("summary_in",)),
        "decider": Index(("decider_ref",)),
        "user": Index(("user_ref",)),
        "conversation": Index(_IN_CONVERSATION),
        "expiry": Index(order="expires_at"),
    },
    content=("terms",),
    text=("name", "choice", "decided_by"),
)

ALLOWED_ACTOR = Kind(
    "allowed",
    records.AllowedActor,
    "AllowedActor",
    {"actor": Index(("actor_ref",)), "parent": Index(("action_id",))},
    parent=ACTION,
)

ENTRY = Kind(
    "transcripts",
    records.Entry,
    "TranscriptEntry",
    {
        "user": Index(("user_ref",), "position", is_numbered=True),
        "conversation": Index(_IN_CONVERSATION, "number", is_numbered=True),
        "speaker": Index(("conversation_ref", "user_ref"), "position", has_no_ties=True),
        "message": Index(("message_ref",)),
        "summaries": Index(("summary_in",)),
        "feedback": Index(("scope",), "rated_at"),
        "channel": Index(("scope",), "created_at"),
        "expiry": Index(order="expires_at"),
    },
    content=("text", "data", "comment"),
    text=("user_id", "text", "actor", "comment"),
    columns={"id": "entry_id", "number": "id"},
)

USAGE = Kind(
    "usage",
    records.UsageTotal,
    "Usage",
    {
        "level": Index(("scope", "level"), "day"),
        "tenant": Index(("tenant_ref", "level"), "day"),
        "user": Index(("user_ref",), "day"),
        "expiry": Index(order="expires_at"),
    },
    text=("model", "tenant", "user_id"),
)

JOB = Kind("job", records.JobRun, "JobRun")

# The outbox is in the caller's database, whatever the store is. ``outbox.py`` has its rules.
OUTBOX_ITEM = Kind("outbox", records.OutboxItem, "OutboxItem")

KINDS: list[Kind[Any]] = [
    *(FINISHED_EVENT, TURN, STEP, CHUNK, HEAD, SLOTS),
    *(STATE, SUBSCRIPTION, CHAT, OWNER, ACTION, ALLOWED_ACTOR, ENTRY, JOB),
    *(FILE, FILE_PIECE, USAGE),
]
HANDLED_BY_NAME: tuple[Kind[Any], ...] = (TURN, ACTION, ENTRY, CHAT, OWNER, USAGE)
"""A user's export and erasure have code for each of these. Others need only a declaration."""
