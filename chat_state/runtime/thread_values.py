"""A conversation's state and its subscription, as values that a rerun can replay."""

from chat_state.runtime import claimed_state
from chat_state.runtime.retention import note_activity
from chat_state.runtime.setup import Setup
from chat_state.runtime.steps.log import StepLog
from chat_state.runtime.steps.replay import Replay
from chat_state.stores.records import Conversation, Fence

SUBSCRIBED = "subscribed"


def state_of(setup: Setup, conversation: Conversation, log: StepLog) -> Replay:
    threads = setup.store.storage.threads

    def load() -> str | None:
        known = log.claimed_state
        return known.text if known and known.is_current() else threads.state(conversation)

    def save(fence: Fence | None, text: str | None, seen: str | None) -> bool:
        claimed_state.forget(conversation.id)
        if fence is None:
            note_activity(setup, conversation)
        return threads.save_state(fence, conversation, text, seen)

    return Replay(log, "state", load, save)


def subscription_of(setup: Setup, conversation: Conversation, log: StepLog) -> Replay:
    threads = setup.store.storage.threads

    def load() -> str | None:
        return SUBSCRIBED if threads.is_subscribed(conversation) else None

    def save(fence: Fence | None, text: str | None, seen: str | None) -> bool:
        if fence is None:
            note_activity(setup, conversation)
        threads.set_subscribed(fence, conversation, text is not None)
        return True

    return Replay(log, "subscription", load, save)
