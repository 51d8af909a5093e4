"""PostgreSQL's hot operations, as one statement each.

A statement that writes either does all of its operation and returns a row, or does nothing;
``postgres`` then lets the portable code find out why. None needs session state or preparing.
"""

from functools import cache

from chat_state.stores.database.clock import NOW_SQL
from chat_state.stores.database.rows import ACTION_COLUMNS, PLACE_COLUMNS, TURN_COLUMNS
from chat_state.stores.database.transcripts import ENTRY_COLUMNS
from chat_state.stores.records import Head

NOW = NOW_SQL["postgresql"]
LATER = f"{NOW} + %(ttl)s::float8"
LIVE = f"(expires_at IS NULL OR expires_at > {NOW})"

IS_SUBSCRIBED = "SELECT 1 FROM chat_state_subscription WHERE id = %(id)s"

GET = f"SELECT value FROM chat_state_cacheentry WHERE id = %(id)s AND {LIVE}"
SET = f"""
INSERT INTO chat_state_cacheentry AS old (id, prefix, key, value, expires_at)
VALUES (%(id)s, %(prefix)s, %(key)s, %(value)s, {LATER})
ON CONFLICT (id) DO UPDATE SET value = excluded.value, expires_at = excluded.expires_at"""
SET_IF_ABSENT = f"{SET} WHERE old.expires_at <= {NOW}"
CONSUME = f"DELETE FROM chat_state_cacheentry WHERE id = %(id)s AND {LIVE} RETURNING value"

ACQUIRE = f"""
INSERT INTO chat_state_lock AS old (id, prefix, key, owner, owner_ref, acquired_at, expires_at)
VALUES (%(id)s, %(prefix)s, %(key)s, %(owner)s, %(owner_ref)s, {NOW}, {LATER})
ON CONFLICT (id) DO UPDATE SET owner = excluded.owner, owner_ref = excluded.owner_ref,
  acquired_at = excluded.acquired_at, expires_at = excluded.expires_at
WHERE old.expires_at <= excluded.acquired_at"""
_HELD = f"id = %(id)s AND owner_ref = %(owner_ref)s AND expires_at > {NOW}"
EXTEND = f"UPDATE chat_state_lock SET expires_at = {LATER} WHERE {_HELD}"
RELEASE = f"DELETE FROM chat_state_lock WHERE {_HELD}"

# The DELETE sees the statement's snapshot, and would miss an item that a rival added since.
# So the head must still be the one in that snapshot.
PUSH = f"""
WITH seen AS (SELECT start, stop FROM chat_state_sequence WHERE id = %(id)s),
head AS (
  INSERT INTO chat_state_sequence AS old (id, prefix, kind, key, start, stop, expires_at)
  VALUES (%(id)s, %(prefix)s, %(kind)s, %(key)s, 0, 1, {LATER})
  ON CONFLICT (id) DO UPDATE SET stop = old.stop + 1,
    start = greatest(old.start, old.stop + 1 - %(cap)s::int8),
    expires_at = coalesce(excluded.expires_at, old.expires_at)
  WHERE old.stop = (SELECT stop FROM seen) AND (old.expires_at IS NULL OR old.expires_at > {NOW})
    AND old.stop - old.start < %(limit)s::int8
  RETURNING start, stop),
added AS (
  INSERT INTO chat_state_sequenceitem (sequence_id, position, value)
  SELECT %(id)s, stop - 1, %(value)s FROM head),
evicted AS (
  DELETE FROM chat_state_sequenceitem WHERE sequence_id = %(id)s
    AND position >= (SELECT start FROM seen) AND position < (SELECT start FROM head))
SELECT stop - start FROM head"""


@cache
def slice_(start_from_end: bool, stop_from_end: bool) -> str:
    def bound(name: str, from_end: bool) -> str:
        base = "stop" if from_end else "start"
        return f"(SELECT {base} + %({name})s FROM chat_state_sequence WHERE id = %(id)s AND {LIVE})"

    return f"""
SELECT value FROM chat_state_sequenceitem WHERE sequence_id = %(id)s
  AND position >= {bound("start", start_from_end)} AND position < {bound("stop", stop_from_end)}
ORDER BY position"""


# Turns

_TURN = f"SELECT json_build_array({', '.join(TURN_COLUMNS)})::text FROM chat_state_turn"
_OWN = "conversation_ref = %(conversation_ref)s"
LOAD = f"""
SELECT {NOW}, {", ".join(Head._fields)},
  EXISTS (SELECT FROM chat_state_subscription WHERE id = %(conversation_ref)s),
  EXISTS (SELECT FROM chat_state_receipt WHERE id = %(id)s AND expires_at > {NOW}),
  ({_TURN} WHERE id = %(id)s),
  CASE WHEN unfinished > 0 THEN
    ({_TURN} WHERE {_OWN} AND position IS NOT NULL ORDER BY position LIMIT 1) END,
  CASE WHEN unfinished > 0 THEN
    ({_TURN} WHERE {_OWN} AND due_at IS NOT NULL ORDER BY due_at LIMIT 1) END
  {{action}}
FROM (SELECT) AS one LEFT JOIN chat_state_conversation ON id = %(conversation_ref)s"""
LOAD_WITH_ACTION = LOAD.format(
    action=f""", (SELECT json_build_array({", ".join(ACTION_COLUMNS + PLACE_COLUMNS)})::text
  FROM chat_state_action WHERE id = %(action_id)s)"""
)
LOAD = LOAD.format(action="")

_HEAD_VALUES = ", ".join(f"%(head_{name})s" for name in Head._fields)
NEW_HEAD = f"""
WITH head AS (
  INSERT INTO chat_state_conversation (id, prefix, scope, channel, key, {", ".join(Head._fields)})
  VALUES (%(conversation_ref)s, %(prefix)s, %(scope)s, %(channel)s, %(conversation)s,
    {_HEAD_VALUES})
  ON CONFLICT DO NOTHING RETURNING 1)"""
SWAP_HEAD = f"""
WITH head AS (
  UPDATE chat_state_conversation SET ({", ".join(Head._fields)}) = ({_HEAD_VALUES})
  WHERE id = %(conversation_ref)s AND version = %(seen)s RETURNING 1)"""
_SWAPPED = "EXISTS (SELECT FROM head)"
_NEW_TURN = ("prefix", "payload", *PLACE_COLUMNS, *TURN_COLUMNS)
ADD_TURN = f"""
INSERT INTO chat_state_turn ({", ".join(_NEW_TURN)})
SELECT {", ".join(f"%({name})s" for name in _NEW_TURN)} FROM head"""
UPDATE_TURN = f"""
UPDATE chat_state_turn SET {", ".join(f"{name} = %({name})s" for name in TURN_COLUMNS[1:])}
WHERE id = %(id)s AND {_SWAPPED}"""
# A step that this snapshot misses trips the foreign key, and the statement is run again.
FINISH_TURN = f""",
steps AS (DELETE FROM chat_state_turnstep WHERE turn_id = %(id)s AND {_SWAPPED}),
turn AS (DELETE FROM chat_state_turn WHERE id = %(id)s AND {_SWAPPED})
INSERT INTO chat_state_receipt (id, prefix, expires_at)
SELECT %(id)s, %(prefix)s, %(until)s FROM head
ON CONFLICT (id) DO UPDATE SET expires_at = excluded.expires_at"""

# A turn's writes. Each begins with one of these two, and selects from "fence".

_LEASED = f"id = %(turn_id)s AND owner = %(owner)s AND due_at > {NOW}"
FENCED = f"WITH fence AS (SELECT FROM chat_state_turn WHERE {_LEASED} FOR SHARE)"
UNFENCED = "WITH fence AS (SELECT)"

_STEP = """
INSERT INTO chat_state_turnstep (id, turn_id, value)
SELECT %(step_id)s, %(turn_id)s, %(step)s FROM {source}
ON CONFLICT (id) DO UPDATE SET value = excluded.value"""
RENEW = f"UPDATE chat_state_turn SET due_at = {LATER} WHERE {_LEASED}"
RENEW_WITH_STEP = f"WITH fence AS ({RENEW} RETURNING 1){_STEP.format(source='fence')}"

SUBSCRIBE = """
INSERT INTO chat_state_subscription (id, prefix, channel, key)
SELECT %(conversation_ref)s, %(prefix)s, %(channel)s, %(conversation)s FROM fence
ON CONFLICT (id) DO UPDATE SET key = excluded.key"""

STATE = "SELECT value FROM chat_state_threadstate WHERE id = %(id)s"
SWAP_STATE = """
UPDATE chat_state_threadstate SET value = %(value)s, tag = %(tag)s
WHERE id = %(conversation_ref)s AND tag = %(seen)s AND EXISTS (SELECT FROM fence)"""
PUT_STATE = """
INSERT INTO chat_state_threadstate (id, prefix, channel, key, value, tag)
SELECT %(conversation_ref)s, %(prefix)s, %(channel)s, %(conversation)s, %(value)s, %(tag)s
FROM fence
ON CONFLICT (id) DO UPDATE SET value = excluded.value, tag = excluded.tag WHERE %(blind)s"""


@cache
def append_entry(with_step: bool, capped: bool) -> str:
    """Guards its head as ``PUSH`` does."""
    step = f", step AS ({_STEP.format(source='head')})"
    evict = """, evicted AS (
  DELETE FROM chat_state_transcriptentry WHERE user_ref = %(user_ref)s
    AND position >= (SELECT start FROM seen) AND position < (SELECT start FROM head))"""
    return f""",
seen AS (SELECT start, stop FROM chat_state_transcripthead WHERE id = %(user_ref)s),
head AS (
  INSERT INTO chat_state_transcripthead AS old (id, prefix, start, stop, expires_at)
  SELECT %(user_ref)s, %(prefix)s, 0, 1, {LATER} FROM fence
  ON CONFLICT (id) DO UPDATE SET stop = old.stop + 1,
    start = greatest(old.start, old.stop + 1 - %(cap)s::int8),
    expires_at = CASE WHEN old.expires_at IS NULL OR old.expires_at > excluded.expires_at
      THEN old.expires_at ELSE excluded.expires_at END
  WHERE old.stop = (SELECT stop FROM seen)
  RETURNING start, stop){step if with_step else ""}{evict if capped else ""}
INSERT INTO chat_state_transcriptentry (prefix, scope, channel, user_id, user_ref, conversation,
  conversation_ref, position, role, platform, text, created_at, expires_at)
SELECT %(prefix)s, %(scope)s, %(channel)s, %(user_id)s, %(user_ref)s, %(conversation)s,
  %(conversation_ref)s, stop - 1, %(role)s, %(platform)s, %(text)s, {NOW}, {LATER} FROM head"""


@cache
def entry_page(in_conversation: bool, newest_first: bool) -> str:
    """The age is written so that no index fits it: the one in position order ends early."""
    return f"""
SELECT {", ".join(ENTRY_COLUMNS)} FROM chat_state_transcriptentry
WHERE user_ref = %(user_ref)s {f"AND {_OWN}" if in_conversation else ""}
  AND position {"<" if newest_first else ">"} %(past)s
  AND least(expires_at, created_at + %(max_age)s::float8) > {NOW}
ORDER BY position {"DESC" if newest_first else ""} LIMIT %(limit)s"""
