"""Signals. A receiver that raises is logged by Django and disturbs no turn."""

from django.dispatch import Signal

# The sender is the Channel. Arguments: conversation, turn_id, attempt.
turn_started = Signal()
turn_finished = Signal()
lease_lost = Signal()
# The sender is the Channel. Arguments: conversation, turn_id, attempt, error (the exception), and
# event (None if the stored event could not be read).
turn_failed = Signal()
# The sender is the Channel. Arguments: conversation, turn_id, attempt, error, and pause (the
# seconds until the next attempt).
turn_retrying = Signal()

# The sender is the Channel. Arguments: conversation, turn_id, event.
event_duplicate = Signal()
event_dropped = Signal()
event_ignored = Signal()

# The sender is the Channel. Arguments: conversation, turn_id, entry: the reply's TranscriptEntry,
# score: 1, -1, or None if it was taken back, and comment.
feedback_given = Signal()

# The sender is the store's class. Arguments: store, counts.
sweep_finished = Signal()
