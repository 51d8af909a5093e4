"""Takes out of a view what one actor's browser must not get. Every route reads through this."""

import re
from dataclasses import replace

from django.utils.translation import gettext as _

from chat_state.contrib.agents.approvals import question_without_arguments
from chat_state.contrib.agents.notes import note_of
from chat_state.contrib.pages.options import Options
from chat_state.contrib.pages.view import AgentQuestion, ApprovalView, BotMessage, UserMessage, View
from chat_state.runtime.effects.entries import reply_view_in
from chat_state.runtime.parts import Placed, Reasoning, ToolCall
from chat_state.runtime.replies import markdown
from chat_state.runtime.replies.content import Draft
from chat_state.runtime.replies.outcomes import waits_for_staff
from chat_state.runtime.transcripts import public
from chat_state.stores.records import Entry

# Release 0.3.0 stored the whole calls after these words, on one line. All after a name goes.
_OLD_WARNING = re.compile(r"(Approved, but not run, as its tool no longer takes it: [^(\n]*)(.*)")


def visible(view: View, options: Options, actor: str) -> View:
    """Return the view without the tool contents and reasoning that this actor may not see."""
    questions = {r.question.approval: r.question for r in view.replies() if r.question}
    items = (
        item if isinstance(item, UserMessage) else _reply(item, questions, options, actor)
        for item in view.items
    )
    shown = [i for i in items if isinstance(i, UserMessage) or i.entry_id or not i.draft.is_empty]
    return replace(view, items=shown)


def is_shown_whole(stored: Entry) -> bool:
    """Whether ``visible`` surely leaves an entry's text whole.

    A search must not tell what was cut.
    """
    entry = public(stored)
    may_ask = "asked" in note_of(entry) or reply_view_in(entry.data).get("tokens")
    return not (may_ask or _OLD_WARNING.search(entry.text))


def plain_tool_error() -> str:
    """Return what a page shows for a failed call whose own error it does not get."""
    return _("The tool has failed.")


def _reply(
    reply: BotMessage, questions: dict[str, AgentQuestion], options: Options, actor: str
) -> BotMessage:
    draft, approval = reply.draft, reply.approval
    is_asked = bool(approval and approval.asks(actor))

    def without_contents(placed: Placed) -> Placed:
        call = placed.part
        if not isinstance(call, ToolCall) or call.is_in_browser or options.shows_tool(call.name):
            return placed
        is_in_question = approval and call.id in approval.calls and call.name in approval.tools
        arguments = call.arguments if is_asked and is_in_question else None
        error = None if call.error is None else plain_tool_error()
        return placed._replace(part=replace(call, arguments=arguments, result=None, error=error))

    text = draft.text
    if options.show_tools is not True:
        by_agents: list[ApprovalView | None] = [
            each for each in reply.approvals if each.tools or each.id in questions
        ]
        for each in by_agents or [approval]:
            asked_about = _tools_asked_about(reply, each, questions)
            is_shown = asked_about and all(map(options.shows_tool, asked_about))
            if asked_about is not None and not (is_shown or (each and each.asks(actor))):
                text = _with_question(draft, question_without_arguments(asked_about))
        text = _OLD_WARNING.sub(lambda found: found[1] + (found[2] and "(…)"), text)
    if for_staff := {t for each in reply.approvals if each.is_for_staff for t in each.tokens}:
        text += f"\n\n{waits_for_staff()}"
        # Alone, it keeps its tokens, by which an encoder shows its calls and its outcome.
        others = tuple(each for each in draft.buttons if each.token not in for_staff)
        draft = draft if approval else draft._replace(buttons=others)
    parts = (p for p in draft.parts if options.show_reasoning or not isinstance(p.part, Reasoning))
    return reply._replace(draft=draft._replace(text=text, parts=(*map(without_contents, parts),)))


def _tools_asked_about(
    reply: BotMessage, approval: ApprovalView | None, questions: dict[str, AgentQuestion]
) -> tuple[str, ...] | None:
    """Return the tools that a reply asks to approve, by name.

    The result is None unless the reply is an agent's question, or has the buttons of one.
    """
    if approval and approval.tools:
        return approval.tools
    question = reply.question or (questions.get(approval.id) if approval else None)
    if question is None:
        return None
    calls = [c for c in reply.draft.calls if approval and c.id in approval.calls]
    if not question.tools and any(call.is_in_browser for call in reply.draft.calls):
        return None  # It has only asked the browser, and has no words for that.
    return question.tools or tuple(call.name for call in calls)


def _with_question(draft: Draft, question: str) -> str:
    """Return a draft's text with ``question`` in the place of the stored question.

    The stored one is all that follows the last call. It may quote arguments in any form.
    """
    before = draft.text_until_last_call
    question = markdown.escape(question) if draft.is_markdown else question
    return f"{before}\n\n{question}" if before else question
