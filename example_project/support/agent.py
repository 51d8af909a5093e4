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
    remind_after: int | None
    """In seconds."""


class Overloaded(Exception):
    """As a model's 529."""


class RuleAgent:
    def __init__(self, conversation: str) -> None:
        self.conversation = conversation

    def run(self, text: str, ticket: Ticket, earlier: list[str], attempt: int) -> Draft:
        time.sleep(settings.THINKING_SECONDS * (10 if "slowly" in text else 1))
        if "overloaded" in text.lower():
            if attempt < 3:
                raise Overloaded
            return _say(f"I was, but attempt {attempt} got through.")
        words = re.sub(r"<@\w+>|(?<!\S)@\w+", "", text).strip()
        number = re.search(r"\b\d{1,9}\b", words)
        wants_refund = "refund" in words.lower()
        if "remind" in words.lower():
            delay = int(number[0]) if number else 5
            return _say(f"I will remind you in {delay} seconds.", remind_after=delay)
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


def _say(
    text: str,
    *,
    refund: int | None = None,
    needs_order: bool = False,
    remind_after: int | None = None,
) -> Draft:
    return {
        "text": text,
        "refund": refund,
        "needs_order": needs_order,
        "remind_after": remind_after,
    }
