"""The hot reads, as one statement on every database. The ORM takes longer to build them."""

from collections.abc import Collection
from functools import cache
from typing import Any

from chat_state.stores.database.clock import NOW_SQL
from chat_state.stores.database.rows import ACTION, ENTRY, HEAD, TURN, Layout

_FIRST_BY = """(SELECT id FROM chat_state_turn WHERE conversation_ref = %(conversation_ref)s
  AND {0} IS NOT NULL ORDER BY {0}{1} LIMIT 1)"""

SNAPSHOT_PARTS: tuple[tuple[Layout[Any], str, str], ...] = (
    (HEAD, "chat_state_conversation", "%(conversation_ref)s"),
    (TURN, "chat_state_turn", "%(turn_id)s"),
    (TURN, "chat_state_turn", _FIRST_BY.format("position", "")),
    (TURN, "chat_state_turn", _FIRST_BY.format("due_at", ", id")),
    (ACTION, "chat_state_action", "%(action_id)s"),
)
"""The head, turn, front, soonest and action of a ``Snapshot``: each one's layout, table and id."""


def snapshot_facts(vendor: str) -> str:
    """The clock, ``subscribed`` and ``event_finished``."""
    return f"""{NOW_SQL[vendor]},
  EXISTS (SELECT 1 FROM chat_state_subscription WHERE id = %(conversation_ref)s),
  EXISTS (SELECT 1 FROM chat_state_finishedevent
    WHERE id = %(turn_id)s AND expires_at > {NOW_SQL[vendor]})"""


@cache
def snapshot(vendor: str) -> str:
    """One row: the facts, then the columns of each part."""
    parts = list(enumerate(SNAPSHOT_PARTS))
    columns = [f"p{n}.{column}" for n, (layout, _, _) in parts for column in layout.columns]
    joins = [f"LEFT JOIN {table} p{n} ON p{n}.id = {id_}" for n, (_, table, id_) in parts]
    return f"""
SELECT {snapshot_facts(vendor)}, {", ".join(columns)}
FROM (SELECT 1) AS one {" ".join(joins)}"""


def due(vendor: str, channels: int, tenants: int, limit: int, within: float) -> str:
    """Takes, for each channel, its scope and the tenants to leave out.

    A branch for each channel lets every one end early on the index.
    """
    others = f"AND tenant_ref NOT IN ({placeholders(tenants)})" if tenants else ""
    branch = f"""SELECT * FROM (
  SELECT due_at, id, scope, channel, head.key, tenant_ref FROM chat_state_conversation head
  WHERE scope = %s AND due_at <= {NOW_SQL[vendor]} + {within:f} {others}
  ORDER BY due_at LIMIT {limit:d}) AS due"""
    return " UNION ALL ".join([branch] * channels)


NEXT_LINE = "SELECT min(line) FROM chat_state_turn WHERE line > %(after)s"
WHOLE_TURN = ", ".join(TURN.columns)
IN_LINE = f"""SELECT {WHOLE_TURN} FROM chat_state_turn
WHERE line = %(line)s AND arrival >= %(since)s ORDER BY arrival LIMIT %(limit)s"""
QUEUE = f"""SELECT {WHOLE_TURN} FROM chat_state_turn
WHERE conversation_ref = %(ref)s AND position IS NOT NULL ORDER BY position LIMIT %(limit)s"""
IS_SUBSCRIBED = "SELECT 1 FROM chat_state_subscription WHERE id = %(id)s"
STATE = "SELECT value FROM chat_state_threadstate WHERE id = %(id)s"
CONTENTS = """SELECT id, payload FROM chat_state_turn WHERE id = %(id)s
UNION ALL SELECT id, value FROM chat_state_turnstep WHERE turn_id = %(id)s"""


def among(vendor: str, name: str, ids: Collection[str]) -> tuple[str, dict[str, str]]:
    """The condition that a row's id is one of these digests, and its parameters.

    PostgreSQL's has one shape for any number, so that it can be prepared.
    """
    if vendor == "postgresql":
        return f"id = ANY(string_to_array(%({name})s, ' '))", {name: " ".join(ids)}
    params = {f"{name}{number}": id_ for number, id_ in enumerate(ids or [""])}
    return f"id IN ({', '.join(f'%({each})s' for each in params)})", params


def by_id(vendor: str, columns: str, ids: Collection[str]) -> tuple[str, Any]:
    """A read of these turns, with its parameters."""
    condition, params = among(vendor, "ids", ids)
    return f"SELECT {columns} FROM chat_state_turn WHERE {condition}", params


def placeholders(count: int) -> str:
    return ", ".join(["%s"] * count)


@cache
def entry_page(
    vendor: str, by_user: bool, by_conversation: bool, by_turn: bool, newest_first: bool
) -> str:
    """The ages are written so that no index fits them: the one that gives the order ends early."""
    now, order, down = NOW_SQL[vendor], "position" if by_user else "id", "DESC" * newest_first
    started = "(SELECT first_started_at FROM chat_state_turn WHERE id = %(turn_id)s)"
    conditions = [
        "user_ref = %(user_ref)s" * by_user,
        "conversation_ref = %(ref)s" * (by_user and by_conversation),
        # As a range, so that no planner takes the primary key's index for this order.
        "conversation_ref BETWEEN %(ref)s AND %(ref)s" * (not by_user),
        f"{order} {'<' if newest_first else '>'} %(past)s",
        f"coalesce(expires_at, {now} + 1) > {now} AND created_at + %(max_age)s > {now}",
        f"(turn_id = %(turn_id)s OR created_at <= coalesce({started}, {now}))" * by_turn,
    ]
    columns = (order if column == "position" else column for column in ENTRY.columns)
    return f"""
SELECT {", ".join(columns)} FROM chat_state_transcriptentry
WHERE {" AND ".join(filter(None, conditions))}
ORDER BY {"" if by_user else f"conversation_ref {down}, "}{order} {down} LIMIT %(limit)s"""


def news(vendor: str, heads: Collection[str], steps: Collection[str]) -> tuple[str, Any]:
    """A read of the versions of these heads and the values of these steps, with its parameters."""
    is_head, head_params = among(vendor, "heads", heads)
    is_step, step_params = among(vendor, "steps", steps)
    statement = f"""SELECT id, version FROM chat_state_conversation WHERE {is_head}
UNION ALL SELECT id, value FROM chat_state_turnstep WHERE {is_step}"""
    return statement, head_params | step_params
