"""Adds the replies that are being written to what is stored of a conversation."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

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
    # These two give the id of the reply that has the part.
    first_in_answer: dict[tuple[str, str], str] = {}
    waiting: dict[str, str] = {}
    last_asker: dict[tuple[str, str], BotMessage] = {}
    for reply in (item for item in items if isinstance(item, BotMessage) and item.draft.parts):
        parts[reply.id] = {}
        for each in reply.draft.parts:
            holder = reply.id if each.key.isdecimal() else waiting.pop(each.key, None)
            where = view.answer_of(reply.turn), each.key
            holder = holder or first_in_answer.setdefault(where, reply.id)
            parts[holder][each.key] = _updated(parts[holder].get(each.key, each), each)
            if isinstance(each.part, ToolCall) and each.part.state == "waiting":
                waiting[each.key], last_asker[holder, each.key] = holder, reply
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


def _settled(placed: Placed, holder: BotMessage, reply: BotMessage, view: View) -> Placed:
    """Give a call that no reply has ended the state that its approval or its turn's end implies.

    ``holder`` shows the call. ``reply`` is the last that has had it waiting, or else ``holder``.
    """
    call, approval = placed.part, reply.approval
    if not (isinstance(call, ToolCall) and call.state in ("running", "waiting")):
        return placed
    state: CallState = call.state
    answer, is_stopped = view.answer_of(reply.turn), reply.is_stopped
    if approval and call.id in approval.calls and approval.state != "open":
        has_result = call.is_in_browser and approval.state != "expired"
        state = "running" if approval.choice == "approve" or has_result else "denied"
        if not has_result:
            answer = view.answer_of(approval.turn)
            # Only an agent notes results. With none, the decision's turn may have been discarded.
            is_stopped |= bool(reply.question) and call.id not in view.ended_calls
    if state == "running" and view.state(answer) == "failed":
        state = "stopped"
    elif state == "running" and not view.progress(answer):
        state = "stopped" if is_stopped else "done"
    elif state == "waiting" and reply is not holder:  # A client would show the first question.
        state = "running"
    return placed._replace(part=replace(call, state=state))
