"""The errors that chat_state raises at run time.

Wrong configuration raises Django's ``ImproperlyConfigured`` at start-up.
"""


class ChatStateError(Exception):
    """The root of all errors below."""


class InvalidValue(ChatStateError, ValueError):
    """A key, value, duration or event was refused. Nothing was written."""


class InvalidState(ChatStateError):
    """A thread's state does not fit the channel's state type."""


class StateConflict(ChatStateError):
    """Someone else changed the state between this turn's read and its write."""


class LeaseLost(ChatStateError):
    """The turn's lease, or a held lock, is no longer ours."""


class LockTimeout(ChatStateError):
    """The lock was still held when the wait ran out."""


class QueueFull(ChatStateError):
    """A queue, or a conversation's waiting turns, reached its bound."""


class StoreUnavailable(ChatStateError):
    """The store did not answer. A write may or may not have happened."""
