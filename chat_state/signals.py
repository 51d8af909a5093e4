"""Signals. A receiver that raises is logged by Django and disturbs no turn."""

from django.dispatch import Signal

# The sender is the Channel. Arguments: conversation, turn_id, attempt.
turn_started = Signal(use_caching=True)
turn_finished = Signal(use_caching=True)
lease_lost = Signal(use_caching=True)
# As above, error: the exception, and event: None if the stored one could not be read.
turn_failed = Signal(use_caching=True)
# As the first three, error, and pause: the seconds until the next attempt.
turn_retrying = Signal(use_caching=True)

# The sender is the Channel. Arguments: conversation, turn_id, event.
event_duplicate = Signal(use_caching=True)
event_dropped = Signal(use_caching=True)
event_ignored = Signal(use_caching=True)

# The sender is the store's class. Arguments: store, counts.
sweep_finished = Signal(use_caching=True)
