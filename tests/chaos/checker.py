"""Reads the recorded history, and the transcripts that it left."""

from collections import Counter, defaultdict
from itertools import pairwise

VIOLATIONS = ("lost", "out of order", "repeated entries", "lost-lease writes", "decided twice")


def check(history, sent, channel):
    by_kind = defaultdict(list)
    for kind, *rest in history:
        by_kind[kind].append(rest)
    # A turn whose worker died three times is set aside for an operator, by design.
    set_aside = {turn.event.id for turn in channel.failed()}
    replies = {
        key: [entry.text for entry in channel.transcripts.list(f"web:{key}", roles=["assistant"])]
        for key in sent
    }
    accepted = {id_ for _, id_, _ in by_kind["accepted"]}
    accepted |= {id_ for _, id_, outcome in by_kind["click"] if outcome in ("queued", "duplicate")}
    answered = {text for texts in replies.values() for text in texts}
    answered |= {id_ for _, _, id_ in by_kind["decided"]}
    decisions = Counter(approval for approval, _ in {(a, c) for a, c, _ in by_kind["decided"]})
    starts = {(text, attempt): at for _, text, attempt, at in by_kind["start"]}
    recoveries = [at - starts[t, n - 1] for (t, n), at in starts.items() if (t, n - 1) in starts]
    return {
        "accepted": len(accepted),
        "approvals": len(decisions),
        "lost": len(accepted - answered - set_aside),
        "out of order": sum(int(a) > int(b) for own in replies.values() for a, b in pairwise(own)),
        "repeated entries": sum(len(own) - len(set(own)) for own in replies.values()),
        "lost-lease writes": _stale_writes(history),
        "decided twice": sum(count > 1 for count in decisions.values()),
        "set aside": len(set_aside),
        "reruns": sum(attempt > 1 for _, attempt in starts),
        "longest recovery": round(max(recoveries, default=0), 1),
    }


def _stale_writes(history):
    """Writes that went through although a later run had started before they began."""
    latest, doomed, count = {}, set(), 0
    for kind, *entry in history:
        if kind in ("start", "writing", "wrote"):
            conversation, run = entry[0], (int(entry[1]), entry[2])
            if kind == "start":
                latest[conversation] = max(run, latest.get(conversation, run))
            elif kind == "writing" and run < latest[conversation]:
                doomed.add(run)
            count += kind == "wrote" and run in doomed
    return count
