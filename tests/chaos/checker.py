"""Compares a run's endings with those of a run with no fault, and reads its history."""

from collections import Counter, defaultdict
from importlib import import_module

from chat_state.stores import MemoryStore
from chat_state.testing import advance
from tests.chaos.bot import CAP, make_bot
from tests.chaos.platform import clicks
from tests.reruns.flaky import Rows
from tests.support.events import texts

VIOLATIONS = (
    *("wrong state", "wrong transcript", "wrong rows"),
    *("lost-lease writes", "decided twice", "needless repeats", "missing", "over the cap"),
    *("wrong agent", "wrong usage"),
)


class Notes(defaultdict):
    """A tape in memory, by kind."""

    def __init__(self, entries=()):
        super().__init__(list)
        for entry in entries:
            self.add(*entry)

    def add(self, kind, *rest):
        self[kind].append(rest)


def endings(bot, conversations, rows):
    by_conversation = defaultdict(Counter)
    for row in rows:
        by_conversation[row.partition("/")[0]][row] += 1
    return {
        key: {
            "wrong state": bot.thread(key).state(),
            # By role, since a burst's messages all come before its replies.
            "wrong transcript": [
                texts(bot.transcripts.list(f"web:{key}", roles=[role]))
                for role in ("user", "assistant")
            ],
            "wrong rows": by_conversation[key],
        }
        for key in conversations
    }


def with_no_fault(messages, conversations, has_rows):
    notes = Notes()
    bot = make_bot(MemoryStore(), notes, "inline", 60)
    for message in messages:
        bot.dispatch(message)
    for asked in notes["tokens"]:
        bot.dispatch(clicks(*asked)[0])
    advance(bot, 1)
    return endings(bot, conversations, [row for [row] in notes["row"]] * has_rows)


def set_aside_in(history, bot):
    """The conversations in which a turn lost three workers, and so by design ran late or never.

    If one of them had only been kept from the store, it has run since, and only the tape knows.
    """
    failures = [*Notes(history)["failed"], *((t.conversation, t.error) for t in bot.failed())]
    return {conversation for conversation, error in failures if "died" in error}


def check(history, messages, bot, killed):
    notes, has_rows = Notes(history), bool(bot.store.storage.turns.using)
    set_aside = set_aside_in(history, bot)
    conversations = {message.conversation for message in messages} - set_aside
    found = endings(bot, conversations, Rows(bot.store).names() if has_rows else [])
    expected = with_no_fault(messages, conversations, has_rows)
    decisions = Counter(approval for approval, _ in {(a, c) for a, c, _ in notes["decided"]})
    compared = {message.text for message in messages if message.conversation in conversations}
    starts = {(turn, attempt): at for _, turn, attempt, at in notes["start"]}
    recoveries = [at - starts[t, n - 1] for (t, n), at in starts.items() if (t, n - 1) in starts]
    return {
        **dict.fromkeys(VIOLATIONS, 0),
        "messages": sum((each["wrong state"] or {}).get("messages", 0) for each in found.values()),
        "approvals": len(compared & decisions.keys()),
        "timers": len(compared & {text for [text] in notes["rang"]}),
        "missing": _missing(messages, compared, decisions, notes),
        "merged": sum(count for [count] in notes["burst"]),
        **{k: sum(found[c][k] != expected[c][k] for c in conversations) for k in VIOLATIONS[:3]},
        "lost-lease writes": _stale_writes(history),
        "decided twice": sum(count > 1 for count in decisions.values()),
        **_repeats(notes, killed),
        **_leases_at_once(history, notes),
        "set aside": len(set_aside),
        "attempts in an outage": len(notes["outage"]),
        "reruns": sum(attempt > 1 for _, attempt in starts),
        "longest recovery": round(max(recoveries, default=0), 1),
    }


def check_agents(history, steps, channel):
    agents, notes, calm_notes = import_module("tests.chaos.agents"), Notes(history), Notes()
    all_keys = {step.conversation for step in steps}
    keys = all_keys - set_aside_in(history, channel)
    found, wrong_usage = (
        agents.endings(channel, notes, keys),
        agents.wrong_usage(channel, notes, keys),
    )
    calm = agents.make_channel(MemoryStore(), calm_notes, "inline", 60)
    assert all(step.take(calm) for step in steps)
    expected = agents.endings(calm, calm_notes, keys)
    return {
        "agents' steps": len(steps),
        "agents compared": len(keys),
        "requests": len(notes["billed"]),
        "wrong agent": sum(found[key] != expected[key] for key in keys),
        "wrong usage": wrong_usage,
    }


def _missing(messages, compared, decisions, notes):
    """Approvals that nobody decided, and timers that never fired, in the compared conversations."""
    done = {"approval": decisions.keys(), "timer": {text for [text] in notes["rang"]}}
    asked = [
        (kind, m.text) for m in messages for kind in done if m.data[kind] and m.text in compared
    ]
    return sum(text not in done[kind] for kind, text in asked)


def _repeats(notes, killed):
    """An effect may repeat only if its process died or lost its lease before the record."""
    recorded, lost, by_effect = set(notes["recorded"]), set(notes["lease lost"]), defaultdict(list)
    for run in notes["effect"]:
        by_effect[run[0]].append(run)
    repeats = excused = 0
    for runs in by_effect.values():
        unrecorded = [
            run for run in runs if run in lost or (run[2] in killed and run not in recorded)
        ]
        repeats += len(runs) - 1
        excused += min(len(runs) - 1, len(unrecorded))
    return {"needless repeats": repeats - excused, "repeats after a death or lost lease": excused}


def _leases_at_once(history, notes):
    """An attempt surely holds its lease from its start until it begins a write that succeeds.

    One that is killed or frozen before that write is left out, since it may have lost its lease.
    """
    proved, holding, counts = set(notes["proved"]), Counter(), []
    for kind, *attempt in history:
        if kind in ("leased", "proving") and tuple(attempt) in proved:
            tenant = attempt[0]
            holding[tenant] += 1 if kind == "leased" else -1
            counts += [holding[tenant]] * (kind == "leased")
    return {
        "over the cap": sum(count > CAP for count in counts),
        "most leases of a tenant": max(counts, default=0),
    }


def _stale_writes(history):
    """Writes that went through although a later attempt had started before they began."""
    latest, doomed, count = Counter(), set(), 0
    for kind, *entry in history:
        if kind in ("start", "writing", "wrote"):
            _, turn, attempt = entry[:3]
            if kind == "start":
                latest[turn] = max(attempt, latest[turn])
            elif kind == "writing" and attempt < latest[turn]:
                doomed.add((turn, attempt))
            count += kind == "wrote" and (turn, attempt) in doomed
    return count
