"""Adds the replies that are being written to what is stored of a conversation."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from chat_state.contrib.web.reading import Stored
from chat_state.contrib.web.view import Newer, Said, Shown, View
from chat_state.runtime.replies.content import Draft, ToolUse

Drafts = Mapping[str, Mapping[str, Draft]]
"""By the id of each turn, and then by the name of each of its replies."""


class LiveView:
    """One reader's view. It is built again only if more has changed than the words of a draft.

    So the cost of a piece does not grow with the history.
    """

    def __init__(self, visible: Callable[[View], View]) -> None:
        self._visible, self._view = visible, View([], {}, {})
        self._stored: Stored | None = None
        self._outline: list[object] = []
        self._unfinished: list[Shown] = []

    def update(self, stored: Stored, drafts: Drafts) -> tuple[View, Newer]:
        """The view, and the replies that have other words by now."""
        by_name = {name: d.before_question() for own in drafts.values() for name, d in own.items()}
        outline: list[object] = [
            (name, draft.is_markdown, draft.tools, bool(draft.text), bool(draft.reasoning))
            for name, draft in by_name.items()
        ]
        if stored is not self._stored or outline != self._outline:
            view = with_drafts(stored, drafts)
            self._stored, self._outline, self._view = stored, outline, self._visible(view)
            self._unfinished = [reply for reply in view.replies() if not reply.is_whole]
            return self._view, {}
        newer = View([_with_words(r, by_name[r.id]) for r in self._unfinished], {}, {})
        return self._view, {r.id: r for r in self._visible(newer).items if isinstance(r, Shown)}


def _with_words(reply: Shown, draft: Draft) -> Shown:
    return reply._replace(draft=reply.draft._replace(text=draft.text, reasoning=draft.reasoning))


def with_drafts(stored: Stored, drafts: Drafts) -> View:
    """A turn's drafts come after its last item."""
    view, items = stored.view, list(stored.view.items)
    whole = {item.id for item in items}
    for turn in stored.turns:
        unfinished = [
            Shown(name, draft.before_question(), turn.public_id, False, False, bool(turn.first_id))
            for name, draft in drafts.get(turn.id, {}).items()
            if name not in whole and not draft.is_empty
        ]
        if not unfinished:
            continue
        own = [at for at, item in enumerate(items) if item.turn == turn.public_id]
        at = own[-1] + 1 if own else len(items)
        items[at:at] = unfinished
    return replace(view, items=[*_with_results(items, view)])


def _with_results(items: list[Said | Shown], view: View) -> Iterator[Said | Shown]:
    """A call is shown where it was made, with the result that a later turn has got."""
    latest = {t.id: t for item in items if isinstance(item, Shown) for t in item.draft.tools}
    for item in items:
        if isinstance(item, Shown) and item.draft.tools:
            own = (
                _settled(latest.pop(tool.id)._replace(at=tool.at), item, view)
                for tool in item.draft.tools
                if tool.id in latest
            )
            yield item._replace(draft=item.draft._replace(tools=tuple(own)))
        else:
            yield item


def _settled(tool: ToolUse, reply: Shown, view: View) -> ToolUse:
    approval = reply.approval
    if approval and tool.id in approval.calls and approval.state != "open":
        if approval.choice != "approve":
            return tool._replace(state="denied")
        tool = tool._replace(state="running") if tool.state == "waiting" else tool
    has_ended = tool.state == "running" and not view.progress(view.answer_of(reply.turn))
    return tool._replace(state="done") if has_ended else tool
