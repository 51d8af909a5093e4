"""Adds the replies that are being written to what is stored of a conversation."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from chat_state.contrib.web.reading import Stored
from chat_state.contrib.web.view import Said, Shown, View
from chat_state.runtime.replies.content import Draft, ToolUse


def with_drafts(stored: Stored, drafts: Mapping[str, Mapping[str, Draft]]) -> View:
    """``drafts`` has each turn's, by name. They come after the last item of their turn."""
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
