"""Takes out of a view what one actor's browser must not get. Every route reads through this."""

import re
from dataclasses import replace

from chat_state.contrib.web.options import Options
from chat_state.contrib.web.view import Said, Shown, View
from chat_state.runtime.replies.content import ToolUse

# To the last bracket of the line that may close them, so that no argument can end the match early.
_ARGUMENTS = re.compile(r"(?<=\S)\(\{(?:.*\}\)|.*)")
_NEXT_CALL = re.compile(r"\}\)( and [\w.\\-]+)\(\{")
_LEFT_OUT = "(…)"
# Release 0.3.0 stored the whole calls after these words.
_OLD_WARNING = re.compile("Approved, but not run, as its tool no longer takes it: .*")


def visible(view: View, options: Options, actor: str) -> View:
    items = (
        item if isinstance(item, Said) else _reply(item, options, actor) for item in view.items
    )
    shown = [i for i in items if isinstance(i, Said) or i.is_whole or not i.draft.is_empty]
    return replace(view, items=shown)


def _reply(reply: Shown, options: Options, actor: str) -> Shown:
    draft, approval = reply.draft, reply.approval
    is_asked = bool(approval and approval.asks(actor))

    def tool_use(tool: ToolUse) -> ToolUse:
        if options.shows_tool(tool.name):
            return tool
        is_in_question = approval and tool.id in approval.calls and tool.name in approval.tools
        return tool._replace(input=tool.input if is_asked and is_in_question else None, output=None)

    text = draft.text
    if options.show_tools is not True:
        asked_about = approval.tools if approval else ()
        may_read = is_asked or (asked_about and all(map(options.shows_tool, asked_about)))
        if (reply.is_question or asked_about) and not may_read:
            start = draft.tools[-1].at if draft.tools else 0
            text = text[:start] + _without_arguments(text[start:])
        text = _OLD_WARNING.sub(lambda found: _without_arguments(found[0]), text)
    reasoning = draft.reasoning if options.show_reasoning else ()
    tools = tuple(map(tool_use, draft.tools))
    return reply._replace(draft=draft._replace(text=text, tools=tools, reasoning=reasoning))


def _without_arguments(text: str) -> str:
    """``refund({"order": 7})`` becomes ``refund(…)``, also where it is escaped as Markdown."""
    return _ARGUMENTS.sub(
        lambda found: _LEFT_OUT.join(["", *_NEXT_CALL.findall(found[0]), ""]), text
    )
