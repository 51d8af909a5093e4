"""A few rules, and no AI. With AGENT_MODEL set, ``model`` answers instead."""

import re
import time
from typing import Literal, TypedDict

from django.conf import settings
from django.utils.text import Truncator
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
        number = _number_in(words)
        wants_refund = "refund" in words.lower()
        if "remind" in words.lower():
            delay = 5 if number is None else number
            return _say(f"I will remind you in {delay} seconds.", remind_after=delay)
        if number is not None and (wants_refund or ticket.stage == "needs_order"):
            return _say(f"I can refund order {number}, once that is approved.", refund=number)
        if wants_refund:
            return _say("Which order is it? Send me its number.", needs_order=True)
        if re.search(r"\b(remember|history|said|say)\b", words, re.IGNORECASE):
            quotes = ", ".join(_quote(line, 80) for line in earlier[-3:])
            return _say(f"You said {quotes}." if earlier else "This is your first message.")
        if re.match(r"(hi|hello|hey|/start)\b", words, re.IGNORECASE):
            return _say("Hello! I can refund an order, or tell you what you said before.")
        return _say(f"Noted: {_quote(words, 200)}")


def _number_in(words: str) -> int | None:
    """The one order that is named, or else the one number. With several, it is better to ask."""
    numbers = re.findall(r"(?:\border\W*(?:(?:no|number)\W*)?|#)(\d{1,9})\b", words, re.IGNORECASE)
    found = {*map(int, numbers or re.findall(r"\b\d{1,9}\b", words))}
    return found.pop() if len(found) == 1 else None


def _quote(text: str, length: int) -> str:
    return f"\u201c{Truncator(text).chars(length)}\u201d"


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
