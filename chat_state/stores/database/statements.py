"""The hot operations on a store's own keys, as one statement each on PostgreSQL.

A statement that writes either does all of its operation and returns a row, or does nothing.
"""

from functools import cache

from chat_state.stores.database.clock import NOW_SQL

NOW = NOW_SQL["postgresql"]
LATER = f"{NOW} + %(ttl)s::float8"
LIVE = f"(expires_at IS NULL OR expires_at > {NOW})"


def flush_if(condition: str) -> str:
    """SQL that writes an unused row if ``condition`` holds, so that the commit waits for the disk.

    A commit waits only if it has written. There are several such rows, so that processes seldom
    wait for one another's.
    """
    return f"""
INSERT INTO chat_state_jobrun (id, prefix, job, ran_at)
SELECT lpad(mod(pg_backend_pid(), 32)::text, 40, '0'), '', 'flush', {NOW} WHERE {condition}
ON CONFLICT (id) DO UPDATE SET ran_at = excluded.ran_at"""


FLUSH = flush_if("true")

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
