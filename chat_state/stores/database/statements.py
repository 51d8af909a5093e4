"""PostgreSQL's hot operations, as one statement each.

A statement that writes either does all of its operation and returns a row, or does nothing;
``postgres`` then lets the portable code find out why.
"""

from collections.abc import Iterable
from functools import cache

from chat_state.stores.database.clock import NOW_SQL
from chat_state.stores.database.reads import SNAPSHOT_PARTS, snapshot_facts
from chat_state.stores.database.rows import ENTRY, HEAD, TURN
from chat_state.stores.records import CHANGING_FIELDS

NOW = NOW_SQL["postgresql"]
LATER = f"{NOW} + %(ttl)s::float8"
LIVE = f"(expires_at IS NULL OR expires_at > {NOW})"

# A commit waits for the disk only if its transaction has written something, so this writes a row
# that nothing reads. There are several, so that processes seldom wait for one another's.
_FLUSH = f"""
INSERT INTO chat_state_jobrun (id, prefix, job, ran_at)
SELECT lpad(mod(pg_backend_pid(), 32)::text, 40, '0'), '', 'flush', {NOW} WHERE {{}}
ON CONFLICT (id) DO UPDATE SET ran_at = excluded.ran_at"""
FLUSH = _FLUSH.format("true")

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


def _listed(names: Iterable[str], form: str = "{}") -> str:
    return ", ".join(form.format(name) for name in names)


@cache
def load(with_action: bool, flushes: bool) -> str:
    """As ``reads.snapshot``, with each part as JSON: subqueries are quicker to plan than joins.

    If it ``flushes``, a turn or a decision that it finds is on disk when it returns.
    """
    parts = [
        f"(SELECT json_build_array({_listed(layout.columns)})::text FROM {table} WHERE id = {id_})"
        for layout, table, id_ in SNAPSHOT_PARTS[: None if with_action else -1]
    ]
    found = "EXISTS (SELECT FROM chat_state_turn WHERE id = %(turn_id)s)"
    if with_action:
        decided = "id = %(action_id)s AND decided_at IS NOT NULL"
        found += f" OR EXISTS (SELECT FROM chat_state_action WHERE {decided})"
    flush = f"WITH flush AS ({_FLUSH.format(found)}) " if flushes else ""
    return f"{flush}SELECT {snapshot_facts('postgresql')}, {_listed(parts)}"


def _record(table: str, parameter: str) -> str:
    """A record as one parameter, which is far quicker to send than one for each column."""
    return f"json_populate_record(NULL::chat_state_{table}, %({parameter})s::json) AS new"


_NEW_HEAD = f"""
INSERT INTO chat_state_conversation (id, prefix, scope, channel, key, {_listed(HEAD.columns)})
SELECT %(conversation_ref)s, %(prefix)s, %(scope)s, %(channel)s, %(conversation)s,
  {_listed(HEAD.columns, "new.{}")} FROM {_record("conversation", "head")}
ON CONFLICT DO NOTHING RETURNING 1"""
_SWAP_HEAD = f"""
UPDATE chat_state_conversation AS old SET {_listed(HEAD.columns, "{0} = new.{0}")}
FROM {_record("conversation", "head")}
WHERE old.id = %(conversation_ref)s AND old.version = %(seen)s RETURNING 1"""
_SWAPPED = "EXISTS (SELECT FROM head)"
_FIRST_START = f"CASE WHEN %(#starts)s THEN {NOW} END"
# In these, "#" stands for the prefix of one turn's parameters.
_ADD_TURN = f"""
INSERT INTO chat_state_turn (prefix, payload, first_started_at, {_listed(TURN.columns)})
SELECT %(prefix)s, %(#payload)s, {_FIRST_START}, {_listed(TURN.columns, "new.{}")}
FROM head, {_record("turn", "#turn")}"""
_UPDATE_TURN = f"""
UPDATE chat_state_turn AS old SET {_listed(TURN.fields[1:], "{0} = new.{0}")},
  first_started_at = coalesce(old.first_started_at, {_FIRST_START})
FROM {_record("turn", "#turn")} WHERE old.id = %(#id)s AND {_SWAPPED}"""
# A step that this snapshot misses trips the foreign key, and the statement is run again.
_REMOVE_STEPS = f"DELETE FROM chat_state_turnstep WHERE turn_id = %(#id)s AND {_SWAPPED}"
_REMOVE_TURN = f"DELETE FROM chat_state_turn WHERE id = %(#id)s AND {_SWAPPED}"
_FINISH_EVENT = """
INSERT INTO chat_state_finishedevent (id, prefix, expires_at)
SELECT %(#id)s, %(prefix)s, %(#until)s FROM head
ON CONFLICT (id) DO UPDATE SET expires_at = excluded.expires_at"""
_DECIDE = f"""
UPDATE chat_state_action SET {_listed(CHANGING_FIELDS, "{0} = %(#{0})s")}
WHERE id = %(#id)s AND {_SWAPPED}"""
_EFFECTS = {
    "add": [_ADD_TURN],
    "update": [_UPDATE_TURN],
    "forget": [_REMOVE_STEPS, _REMOVE_TURN],
    "finish": [_REMOVE_STEPS, _REMOVE_TURN, _FINISH_EVENT],
    "decide": [_DECIDE],
}


@cache
def commit(has_head: bool, *effects: str) -> str:
    """The parameters of the first effect start with "e0_", and so on."""
    parts = [
        statement.replace("#", f"e{number}_")
        for number, effect in enumerate(effects)
        for statement in _EFFECTS[effect]
    ]
    named = "".join(f", part{number} AS ({part})" for number, part in enumerate(parts))
    return f"WITH head AS ({_SWAP_HEAD if has_head else _NEW_HEAD}){named} SELECT FROM head"


# A turn's writes

_LEASED = f"id = %(turn_id)s AND owner = %(owner)s AND lease_until > {NOW}"
_NEW_STEP = "NOT EXISTS (SELECT FROM chat_state_turnstep WHERE id = %(step_id)s)"
_STEP = """
INSERT INTO chat_state_turnstep (id, turn_id, value)
SELECT %(step_id)s, %(turn_id)s, %(step)s FROM done"""
RENEW = f"UPDATE chat_state_turn SET lease_until = {LATER} WHERE {_LEASED}"
RENEW_WITH_STEP = f"WITH done AS ({RENEW} AND {_NEW_STEP} RETURNING 1){_STEP}"


@cache
def fenced(write: str, has_fence: bool, has_step: bool) -> str:
    """``write`` is WITH queries that select from "fence". The last is "done", with a row if so."""
    condition = f"{_LEASED} AND {_NEW_STEP}" if has_step else _LEASED
    fence = f"FROM chat_state_turn WHERE {condition} FOR SHARE" if has_fence else ""
    return f"WITH fence AS (SELECT {fence}), {write} {_STEP if has_step else 'SELECT FROM done'}"


_THREAD_COLUMNS = "id, prefix, scope, channel, key, active_at"
_THREAD_VALUES = (
    f"%(conversation_ref)s, %(prefix)s, %(scope)s, %(channel)s, %(conversation)s, {NOW}"
)
SUBSCRIBE = f"""done AS (
  INSERT INTO chat_state_subscription ({_THREAD_COLUMNS})
  SELECT {_THREAD_VALUES} FROM fence
  ON CONFLICT (id) DO UPDATE SET key = excluded.key RETURNING 1)"""

SWAP_STATE = """done AS (
  UPDATE chat_state_threadstate SET value = %(value)s, tag = %(tag)s
  WHERE id = %(conversation_ref)s AND tag = %(seen)s AND EXISTS (SELECT FROM fence) RETURNING 1)"""
PUT_STATE = f"""done AS (
  INSERT INTO chat_state_threadstate ({_THREAD_COLUMNS}, value, tag)
  SELECT {_THREAD_VALUES}, %(value)s, %(tag)s FROM fence
  ON CONFLICT (id) DO UPDATE SET value = excluded.value, tag = excluded.tag WHERE %(blind)s
  RETURNING 1)"""

_ENTRY_VALUES = {name: f"new.{name}" for name in ENTRY.columns} | {
    "prefix": "%(prefix)s",
    "position": "numbered.stop - 1",
    "created_at": NOW,
    "expires_at": LATER,
}


@cache
def append_entry(capped: bool) -> str:
    """Guards its head as ``PUSH`` does."""
    evict = """evicted AS (
  DELETE FROM chat_state_transcriptentry WHERE user_ref = %(user_ref)s
    AND position >= (SELECT start FROM seen) AND position < (SELECT start FROM numbered)),"""
    return f"""
seen AS (SELECT start, stop FROM chat_state_transcripthead WHERE id = %(user_ref)s),
numbered AS (
  INSERT INTO chat_state_transcripthead AS old (id, prefix, start, stop, expires_at)
  SELECT %(user_ref)s, %(prefix)s, 0, 1, {LATER} FROM fence
  ON CONFLICT (id) DO UPDATE SET stop = old.stop + 1,
    start = greatest(old.start, old.stop + 1 - %(cap)s::int8),
    expires_at = CASE WHEN old.expires_at IS NULL OR old.expires_at > excluded.expires_at
      THEN old.expires_at ELSE excluded.expires_at END
  WHERE old.stop = (SELECT stop FROM seen)
  RETURNING start, stop), {evict if capped else ""}
done AS (
  INSERT INTO chat_state_transcriptentry ({_listed(_ENTRY_VALUES)})
  SELECT {_listed(_ENTRY_VALUES.values())} FROM numbered, {_record("transcriptentry", "entry")}
  RETURNING 1)"""
