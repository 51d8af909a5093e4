"""A few rules, and no AI. This class is where your LLM call would go."""

import re
import time
from typing import Literal, TypedDict

from django.conf import settings
from pydantic import BaseModel

Stage = Literal["new", "needs_order", "review", "refunded", "declined"]


class Ticket(BaseModel):
    stage: Stage = "new"
    order: int | None = None
    messages: int = 0


class Draft(TypedDict):
    text: str
    refund: int | None
    """The order for which to ask approval."""
    needs_order: bool


class RuleAgent:
    def __init__(self, conversation: str) -> None:
        self.conversation = conversation

    def run(self, text: str, ticket: Ticket, earlier: list[str]) -> Draft:
        time.sleep(settings.THINKING_SECONDS)
        words = re.sub(r"<@\w+>|@\w+", "", text).strip()
        number = re.search(r"\b\d{1,9}\b", words)
        wants_refund = "refund" in words.lower()
        if number and (wants_refund or ticket.stage == "needs_order"):
            order = int(number[0])
            return _say(f"I can refund order {order}, once that is approved.", refund=order)
        if wants_refund:
            return _say("Which order is it? Send me its number.", needs_order=True)
        if re.search(r"\b(remember|history|said|say)\b", words, re.IGNORECASE):
            quotes = ", ".join(f"\u201c{line[:80]}\u201d" for line in earlier[-3:])
            return _say(f"You said {quotes}." if earlier else "This is your first message.")
        if re.match(r"(hi|hello|hey|/start)\b", words, re.IGNORECASE):
            return _say("Hello! I can refund an order, or tell you what you said before.")
        return _say(f"Noted: \u201c{words[:200]}\u201d")


def _say(text: str, *, refund: int | None = None, needs_order: bool = False) -> Draft:
    return {"text": text, "refund": refund, "needs_order": needs_order}
