"""Adds the replies that are being written to what is stored of a conversation."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from chat_state.contrib.pages.privacy import plain_tool_error
from chat_state.contrib.pages.reading import Stored
from chat_state.contrib.pages.view import BotMessage, NewerDrafts, UserMessage, View
from chat_state.runtime.parts import CallState, Placed, Reasoning, ToolCall
from chat_state.runtime.replies.content import Draft

Drafts = Mapping[str, Mapping[str, Draft]]
"""Drafts, by the id of each turn, and then by the name of each of its replies."""


class LiveView:
    """Keeps one reader's view current.

    The view is built again only if more has changed than the words of a draft. So the cost of a
    streamed piece does not grow with the history.
    """

    def __init__(self, visible: Callable[[View], View]) -> None:
        self._visible, self._view = visible, View([], {}, {})
        self._stored: Stored | None = None
        self._outline: list[object] = []
        self._unfinished: list[BotMessage] = []

    def update(self, stored: Stored, drafts: Drafts) -> tuple[View, NewerDrafts]:
        """Return the view, and the unfinished replies with the words that they have by now."""
        by_name = {name: d.before_question() for own in drafts.values() for name, d in own.items()}
        outline: list[object] = [
            (name, draft.is_markdown, bool(draft.text), [*map(_without_words, draft.parts)])
            for name, draft in by_name.items()
        ]
        if stored is not self._stored or outline != self._outline:
            view = with_drafts(stored, drafts)
            self._stored, self._outline, self._view = stored, outline, self._visible(view)
            self._unfinished = [reply for reply in view.replies() if not reply.is_whole]
            return self._view, {}
        newer = View([_with_words(r, by_name[r.id]) for r in self._unfinished], {}, {})
        return self._view, {
            r.id: r for r in self._visible(newer).items if isinstance(r, BotMessage)
        }


def _without_words(placed: Placed) -> object:
    return placed.key if isinstance(placed.part, Reasoning) else placed


def _with_words(reply: BotMessage, draft: Draft) -> BotMessage:
    thoughts = {each.key: each for each in draft.parts if isinstance(each.part, Reasoning)}
    parts = tuple(thoughts.get(each.key, each) for each in reply.draft.parts)
    return reply._replace(draft=reply.draft._replace(text=draft.text, parts=parts))


def with_drafts(stored: Stored, drafts: Drafts) -> View:
    """Return the stored view with each turn's drafts inserted after the turn's last item."""
    view, items = stored.view, list(stored.view.items)
    whole = {item.id for item in items}
    for turn in stored.turns:
        unfinished = [
            BotMessage(
                name, draft.before_question(), turn.public_id, False, False, bool(turn.first_id)
            )
            for name, draft in drafts.get(turn.id, {}).items()
            if name not in whole and not draft.is_empty
        ]
        if not unfinished:
            continue
        own = [at for at, item in enumerate(items) if item.turn == turn.public_id]
        at = own[-1] + 1 if own else len(items)
        items[at:at] = unfinished
    return replace(view, items=[*_with_updates(items, view)])


def _with_updates(
    items: list[UserMessage | BotMessage], view: View
) -> Iterator[UserMessage | BotMessage]:
    """Yield the items, with each part where its answer first had it, but in its latest state.

    The result of a call that has waited may be in another answer, as when a manager has decided.
    So may a second question about it, which then shows as an approval with no call.
    """
    parts: dict[str, dict[str, Placed]] = {}
    first_in_answer: dict[tuple[str, str], str] = {}  # A reply's id, by answer and key.
    waiting: dict[str, str] = {}  # A reply's id, by the key of a waiting call that it has.
    last_asker: dict[tuple[str, str], BotMessage] = {}  # By the holder's id and the key.
    for reply in (item for item in items if isinstance(item, BotMessage) and item.draft.parts):
        parts[reply.id] = {}
        for each in reply.draft.parts:
            holder_id = reply.id if each.key.isdecimal() else waiting.pop(each.key, None)
            is_waiting = isinstance(each.part, ToolCall) and each.part.state == "waiting"
            if is_waiting and (asker := last_asker.get((holder_id or "", each.key))):
                is_asked_again = asker.approval and asker.approval.turn == reply.turn
                holder_id = holder_id if is_asked_again else None  # Or another call has its id.
            where = view.answer_of(reply.turn), each.key
            holder_id = holder_id or first_in_answer.setdefault(where, reply.id)
            parts[holder_id][each.key] = _updated(parts[holder_id].get(each.key, each), each)
            if is_waiting:
                waiting[each.key], last_asker[holder_id, each.key] = holder_id, reply
    for item in items:
        if isinstance(item, BotMessage) and item.id in parts:
            settled = tuple(
                _settled(each, item, last_asker.get((item.id, key), item), view)
                for key, each in parts[item.id].items()
            )
            yield _with_parts(item, settled)
        else:
            yield item


def _with_parts(reply: BotMessage, parts: tuple[Placed, ...]) -> BotMessage:
    """Return the reply with these parts. Its approvals name no call that it no longer has."""
    draft = reply.draft._replace(parts=parts)
    own = {call.id for call in draft.calls}
    approvals = (a._replace(calls=tuple(c for c in a.calls if c in own)) for a in reply.approvals)
    return reply._replace(draft=draft, approvals=tuple(approvals))


def _updated(old: Placed, new: Placed) -> Placed:
    part = new.part
    if new.hides_result_of(old):
        return old
    if isinstance(part, ToolCall) and isinstance(old.part, ToolCall) and part.arguments is None:
        part = replace(part, arguments=old.part.arguments)
    return old._replace(part=part)


def _settled(placed: Placed, holder: BotMessage, asker: BotMessage, view: View) -> Placed:
    """Give a call that no reply has ended the state that its approval or its turn's end implies.

    ``holder`` shows the call. ``asker`` is the last reply that has had it waiting, or ``holder``.
    """
    call, approval = placed.part, asker.approval
    if not (isinstance(call, ToolCall) and call.state in ("running", "waiting")):
        return placed
    state: CallState = call.state
    answer = view.answer_of(asker.turn)
    at_end: CallState = "stopped" if asker.is_stopped else "done"
    if approval and call.id in approval.calls and approval.state != "open":
        has_result = call.is_in_browser and approval.state != "expired"
        is_approved = approval.choice == "approve" and call.id not in approval.denied
        state = "running" if is_approved or has_result else "denied"
        if not has_result:
            answer = view.answer_of(approval.turn)
            at_end = _after_decision(call, asker, approval.turn, view)
    if state == "running" and view.state(answer) == "failed":
        state = "stopped"
    elif state == "running" and not view.progress(answer):
        state = at_end
    elif state == "waiting" and asker is not holder:  # A client would show the first question.
        state = "running"
    error = plain_tool_error() if state == "failed" else None
    return placed._replace(part=replace(call, state=state, error=error))


def _after_decision(call: ToolCall, asker: BotMessage, turn: str, view: View) -> CallState:
    """Return how an approved call has ended. Its turn is gone, and may have been discarded.

    An agent notes each result. For any other handler, a reply is the only sign that it ran.
    """
    if asker.question:
        return view.ended_calls.get(call.id, "stopped")
    has_replied = any(each.turn == turn for each in view.replies(view.answer_of(turn)))
    return "done" if has_replied else "stopped"
