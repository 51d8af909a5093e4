"""Gives a rerun the earlier tokens of an action, but only for the very same terms."""

import json
from collections.abc import Sequence
from functools import partial
from itertools import count

from chat_state.runtime import tokens
from chat_state.runtime.actions import Terms
from chat_state.runtime.setup import Setup
from chat_state.runtime.steps.log import StepLog
from chat_state.stores.codec import encode
from chat_state.stores.ids import digest
from chat_state.stores.records import Conversation, StoredAction

Choice = str | None


def _meaning(name: str, terms: Terms) -> str:
    """Equal for the same terms in another order, which a set or a model's JSON may well have."""
    allowed = terms.allowed and sorted(set(terms.allowed))
    choices = sorted(choice or "" for choice in terms.choices.values())
    return digest(json.dumps([name, terms.data, choices, allowed, terms.anywhere], sort_keys=True))


class Minter:
    """Makes one thread object's callbacks and approvals."""

    def __init__(
        self, log: StepLog, setup: Setup, conversation: Conversation, user_id: str | None
    ) -> None:
        self._log, self._setup = log, setup
        self._conversation, self._user_id = conversation, user_id
        self._reused: set[str] = set()

    def mint(self, name: str, terms: Terms, choices: Sequence[Choice], timeout: float) -> list[str]:
        """A token for each choice, on these terms. The action outlasts its ``timeout``."""
        encode(terms.data)
        minted = tokens.mint(len(choices))
        terms = terms._replace(choices=dict(zip(map(digest, minted), choices, strict=True)))
        meaning = _meaning(name, terms)
        step_id = self._log.next_id(f"action {meaning}")
        if record := self._log.earlier.get(step_id):
            earlier = dict(record["tokens"])
            return [earlier[choice] for choice in choices]
        if reused := self._from_format_1(name, choices, meaning):
            return reused
        setup, user_ref = self._setup, self._setup.scope.user_ref(self._user_id)
        action = StoredAction(self._conversation, self._id_of(minted), name, terms.pack(), user_ref)
        self._log.write(
            lambda fence: setup.store.storage.actions.add(
                fence, action, setup.rules.action_retention + timeout
            ),
            self._log.step(step_id, "action", tokens=list(zip(choices, minted, strict=True))),
        )
        return minted

    def _from_format_1(self, name: str, choices: Sequence[Choice], meaning: str) -> list[str]:
        """Its steps went by name and choices alone, so the stored action must show the rest."""
        for number in count():
            step_id = self._log.id_in_series(repr((name, choices)), number)
            if step_id not in self._log.earlier:
                break
            earlier: list[str] = self._log.earlier[step_id]["result"]
            load = partial(self._setup.turns.load, self._conversation, "", self._id_of(earlier))
            terms = (stored := self._log.read(load).action) and Terms.unpack(stored.terms)
            same = terms and _meaning(name, terms) == meaning
            if same and step_id not in self._reused:
                self._reused.add(step_id)
                return earlier
        return []

    def _id_of(self, minted: list[str]) -> str:
        return tokens.action_id(self._setup.store.key_prefix, minted[0])
