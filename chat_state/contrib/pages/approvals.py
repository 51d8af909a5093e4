"""Finds the approvals that a reply's buttons belong to, and how each stands."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

from chat_state.contrib.agents.approvals import tools_asked_about
from chat_state.contrib.pages.view import ApprovalView, BotMessage, Item
from chat_state.runtime.events.click import decision_id
from chat_state.runtime.events.terms import Terms
from chat_state.runtime.setup import Setup
from chat_state.stores import tokens
from chat_state.stores.records import Conversation, StoredAction


class ApprovalReader:
    """Reads one conversation's approvals repeatedly. What cannot change is read only once."""

    def __init__(self, setup: Setup, conversation: Conversation) -> None:
        self._setup, self._conversation = setup, conversation
        self._known: dict[str, ApprovalView | None] = {}
        """By action id. A live callback is None."""

    def added_to(self, items: Sequence[Item]) -> list[Item]:
        """Return the items, each reply with its ``approvals``."""
        actions = [self._tokens_by_action(item) for item in items]
        self._read({id_ for own in actions for id_ in own if self._may_change(id_, len(own))})
        return [self._with_approvals(*each) for each in zip(items, actions, strict=True)]

    def _tokens_by_action(self, item: Item) -> dict[str, list[str]]:
        found: dict[str, list[str]] = defaultdict(list)
        for button in item.draft.buttons if isinstance(item, BotMessage) else ():
            found[tokens.action_id(self._setup.store.key_prefix, button.token)].append(button.token)
        return found

    def _may_change(self, id_: str, actions_in_reply: int) -> bool:
        """A page shows that a callback has expired only if it is its reply's one action."""
        if id_ not in self._known:
            return True
        approval = self._known[id_]
        return approval.state == "open" if approval else actions_in_reply == 1

    def _read(self, ids: set[str]) -> None:
        if ids:
            now, found = self._setup.storage.actions.with_clock([*ids])
            self._known |= {id_: ApprovalView(id_, "approval", "expired") for id_ in ids}
            self._known |= {action.id: _view_of(action, now) for action in found}

    def _with_approvals(self, item: Item, actions: dict[str, list[str]]) -> Item:
        if not (actions and isinstance(item, BotMessage)):
            return item
        calls = tuple(call.id for call in item.draft.calls if call.state == "waiting")
        turn_id = partial(self._conversation.turn_id, "web")
        approvals = (
            approval._replace(calls=calls, tokens=tuple(own), turn=turn_id(decision_id(id_)))
            for id_, own in actions.items()
            if (approval := self._known[id_])
        )
        return item._replace(approvals=tuple(approvals))


def _view_of(action: StoredAction, now: float) -> ApprovalView | None:
    approval = ApprovalView(action.id, action.name, "open")
    if terms := Terms.unpack(action.terms):
        approval = approval._replace(
            allowed=None if terms.allowed is None else tuple(terms.allowed),
            tools=tools_asked_about(terms.data),
            denied=tuple(terms.denied_calls),
            is_for_staff=terms.is_for_staff,
            chosen_ref=next((r for r, each in terms.choices.items() if each == action.choice), ""),
        )
    if action.decided_at is not None:
        state: Any = "decided" if action.choice else "timed out"
        return approval._replace(state=state, choice=action.choice)
    if action.expires_at <= now:
        return approval._replace(state="expired")
    return approval if terms and terms.is_approval else None
