"""Renews many leases at once. An owner's name is unique to one claim, so lists of both suffice."""

from collections import defaultdict
from collections.abc import Mapping

from django.db import connections

from chat_state.stores.database.clock import NOW_SQL
from chat_state.stores.database.reads import placeholders
from chat_state.stores.records import Fence


def renew_unlocked(using: str, leases: Mapping[Fence, float]) -> int:
    """One statement, which passes over locked rows instead of waiting. It counts the others."""
    connection, by_length = connections[using], defaultdict(list)
    now = NOW_SQL[connection.vendor]
    for fence, length in leases.items():
        by_length[length].append(fence.owner)
    cases = " ".join(
        f"WHEN owner IN ({placeholders(len(of))}) THEN {n:f}" for n, of in by_length.items()
    )
    each = placeholders(len(leases))
    leased = f"id IN ({each}) AND owner IN ({each}) AND lease_until > {now}"
    later = f"SET lease_until = {now} + CASE {cases} END"
    owners = [owner for same_length in by_length.values() for owner in same_length]
    which = [*(fence.turn_id for fence in leases), *owners]
    if connection.vendor == "mysql":
        # The update would wait if the subquery were merged into it, which the limit prevents, or
        # if it scanned the table, as MariaDB likes to do with a small one.
        skip = "SKIP LOCKED" if connection.features.has_select_for_update_skip_locked else ""
        turns = "chat_state_turn FORCE INDEX (PRIMARY)"
        free = f"SELECT id AS free_id FROM {turns} WHERE {leased} LIMIT {len(leases)}"
        joined = f"({free} FOR UPDATE {skip}) AS free STRAIGHT_JOIN {turns} ON id = free_id"
        statement, params = f"UPDATE {joined} {later}", which + owners
    else:
        skip = "FOR NO KEY UPDATE SKIP LOCKED" if connection.vendor == "postgresql" else ""
        free = f"SELECT id FROM chat_state_turn WHERE {leased}"
        statement = f"UPDATE chat_state_turn {later} WHERE id IN ({free} {skip})"
        params = owners + which
    with connection.cursor() as cursor:
        cursor.execute(statement, params)
        return int(cursor.rowcount)
