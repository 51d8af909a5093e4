"""A conversation as a page shows it. It knows no protocol."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from chat_state import File
from chat_state.runtime.parts import CallState
from chat_state.runtime.replies.content import Draft
from chat_state.stores.ids import digest

State = Literal["waiting", "running", "retrying", "failed", "stopped", "ended"]
UNDER_WAY = ("waiting", "running", "retrying")


class UserMessage(NamedTuple):
    """A user's message."""

    id: str
    text: str
    files: list[File]
    turn: str
    entry_id: str = ""
    """The id of the message's transcript entry. It is empty while the message waits."""
    is_stopped: bool = False
    """Whether a Stop came before any answer."""


class ApprovalView(NamedTuple):
    id: str
    name: str
    state: Literal["open", "decided", "timed out", "expired"]
    choice: str = ""
    calls: tuple[str, ...] = ()
    """The ids of the tool calls that the approval is about."""
    allowed: tuple[str, ...] | None = ()
    """The actors who may decide the approval, or None for anyone."""
    tools: tuple[str, ...] = ()
    """The names of the tools that an agent asks about."""
    is_for_staff: bool = False
    tokens: tuple[str, ...] = ()
    """Those of its tokens that the reply's buttons have."""
    chosen_ref: str = ""
    """The digest of the token for its ``choice``."""
    turn: str = ""
    """The id of the turn that handles its decision, if it gets one."""
    denied: tuple[str, ...] = ()
    """The ids of the calls that were denied, though others were approved."""

    def asks(self, actor: str) -> bool:
        return self.allowed is None or actor in self.allowed


class AgentQuestion(NamedTuple):
    """What an agent's entry says of its request for approval. It outlives the approval."""

    approval: str
    tools: tuple[str, ...]
    """The names of the tools that it asks about. Empty if release 0.3.0 stored the entry."""


class BotMessage(NamedTuple):
    """A reply, whole or not."""

    id: str
    draft: Draft
    turn: str
    is_whole: bool = True
    is_stopped: bool = False
    was_interrupted: bool = False
    """Whether its turn took over from one that a new message had stopped."""
    approvals: tuple[ApprovalView, ...] = ()
    """Those that its buttons belong to. An expired callback counts as an expired approval."""
    question: AgentQuestion | None = None
    """Set if an agent asks for an approval with this reply, which may then quote a call."""
    entry_id: str = ""
    """The id of the reply's transcript entry. It is empty until the reply is whole, and for the
    calls that a failed turn has left."""
    score: int | None = None

    @property
    def approval(self) -> ApprovalView | None:
        """The approval that all its buttons belong to. Only then is it shown as one question."""
        shown = tuple(button.token for button in self.draft.buttons)
        return next((each for each in self.approvals if each.tokens == shown), None)

    @property
    def chosen_label(self) -> str:
        """The label of the button that has decided ``approval``. Empty if it is none of these."""
        ref = (approval := self.approval) and approval.chosen_ref
        return next((b.label for b in self.draft.buttons if ref and digest(b.token) == ref), "")


Item = UserMessage | BotMessage
NewerDrafts = Mapping[str, BotMessage]
"""By id: unfinished replies of a view, with the words that they have now."""


class Progress(NamedTuple):
    """The state of a turn that is unfinished, or has failed."""

    state: State
    attempt: int
    can_stop: bool
    is_click: bool
    awaits_service: bool = False
    """Whether the turn is retrying after an outage, which uses no attempt."""
    replaces: tuple[str, ...] = ()
    """The ids of the turns and entries that the turn's messages delete from the transcript.

    The view lacks them already.
    """


@dataclass(frozen=True)
class View:
    """A conversation's messages and replies, and the progress of its turns.

    An answer is a turn's replies, with those of the turns that go on from it: the turns of its
    approvals' clicks and of ``on_failure``. An answer has its first turn's id.
    """

    items: list[Item]
    turns: Mapping[str, Progress]
    follows: Mapping[str, str]
    """By turn id: the id of the turn that it goes on from."""
    has_earlier: bool = False
    is_with_staff: bool = False
    """Whether a person has taken over. It is not looked up while only the assistant answers."""
    ended_calls: Mapping[str, CallState] = field(default_factory=dict)
    """By call id: how an agent's call has ended in the turn of a decision."""

    def answer_of(self, turn: str) -> str:
        return self._answers.get(turn, turn)

    @cached_property
    def _answers(self) -> dict[str, str]:
        answers: dict[str, str] = {}
        for turn in self.follows:
            chain = [turn]
            while chain[-1] in self.follows and chain[-1] not in answers:
                chain.append(self.follows[chain[-1]])
            answers |= dict.fromkeys(chain, answers.get(chain[-1], chain[-1]))
        return answers

    @cached_property
    def _replies(self) -> dict[str | None, list[BotMessage]]:
        """The replies by answer id, and all of them under None."""
        shown = [item for item in self.items if isinstance(item, BotMessage)]
        replies: dict[str | None, list[BotMessage]] = {None: shown}
        for reply in shown:
            replies.setdefault(self.answer_of(reply.turn), []).append(reply)
        return replies

    @cached_property
    def _progress(self) -> dict[str, dict[str, Progress]]:
        progress: dict[str, dict[str, Progress]] = {}
        for turn, each in self.turns.items():
            progress.setdefault(self.answer_of(turn), {})[turn] = each
        return progress

    @cached_property
    def _stopped(self) -> set[str]:
        return {self.answer_of(item.turn) for item in self.items if item.is_stopped}

    @cached_property
    def states(self) -> set[State]:
        """The states of the view's turns."""
        return {each.state for each in self.turns.values()}

    @cached_property
    def messages(self) -> list[UserMessage]:
        return [item for item in self.items if isinstance(item, UserMessage)]

    @cached_property
    def _messages_by_id(self) -> dict[str, UserMessage]:
        return {each.id: each for each in self.messages}

    def user_message(self, id_: str) -> UserMessage | None:
        return self._messages_by_id.get(id_)

    def replies(self, answer: str | None = None) -> list[BotMessage]:
        return self._replies.get(answer, [])

    def progress(self, answer: str) -> dict[str, Progress]:
        return self._progress.get(answer, {})

    def state(self, answer: str) -> State:
        states = {each.state for each in self.progress(answer).values()}
        order: tuple[State, ...] = ("running", "retrying", "waiting", "failed")
        is_stopped = answer in self._stopped
        return next((s for s in order if s in states), "stopped" if is_stopped else "ended")

    def failed_decisions(self, items: Iterable[Item]) -> dict[str, Progress]:
        """Return the failed turns of these items' approvals, also of those that staff decide."""
        turns = (a.turn for item in items if isinstance(item, BotMessage) for a in item.approvals)
        return {t: own for t in turns if (own := self.turns.get(t)) and own.state == "failed"}

    def clicks_after(self, turn: str) -> list[str]:
        """Return the turns of the clicks under way, except those that are ahead of this turn."""
        queue = [id_ for id_, each in self.turns.items() if each.state in UNDER_WAY]
        later = queue[queue.index(turn) :] if turn in queue else queue
        return [id_ for id_ in later if self.turns[id_].is_click]

    def ids_to_replace(self, old: Sequence[Item], more: Sequence[str] = ()) -> tuple[str, ...]:
        """Return the ``replaces`` of a message that deletes these items, and the ids in ``more``.

        It names a whole turn only if none of that turn's items stays, as in a burst some may.
        """
        answers = {self.answer_of(item.turn) for item in old if isinstance(item, UserMessage)}
        ids = {*more, *(turn for turn in self.follows if self.answer_of(turn) in answers)}
        ids |= {id_ for item in old for id_ in (item.entry_id, item.turn)}
        staying = {item.turn for item in self.items if item.entry_id and item.entry_id not in ids}
        return tuple(sorted(ids - staying - {""}))

    def is_safe_to_replace(self, answer: str) -> bool:
        """Whether no other reply has followed the answer, and nothing of it has been approved.

        A failed answer is safe, since it is retried and keeps its steps.
        """
        state, is_last = self.state(answer), self.answer_of(self.items[-1].turn) == answer
        if state == "failed":
            return True
        return (is_last or state in UNDER_WAY) and not self.may_have_been_approved(answer)

    def has_been_approved(self, answer: str) -> bool:
        """Any choice but "deny" counts."""
        return any(a.choice not in ("", "deny") for r in self.replies(answer) for a in r.approvals)

    def may_have_been_approved(self, answer: str) -> bool:
        """A forgotten choice counts too, if a click has led to a reply."""
        replies = self.replies(answer)
        clicked = {self.follows.get(reply.turn) for reply in replies}
        states = {a.state for r in replies if r.turn in clicked for a in r.approvals}
        return "expired" in states or self.has_been_approved(answer)

    def current_answer(self) -> str | None:
        """Return the oldest answer under way, or else that to the last message or decision."""
        under_way = (turn for turn, each in self.turns.items() if each.state in UNDER_WAY)
        asked = (
            i.turn
            for i in reversed(self.items)
            if isinstance(i, UserMessage) or i.turn in self.follows
        )
        turn = next(under_way, None) or next(asked, None)
        return turn and self.answer_of(turn)
