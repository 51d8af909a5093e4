"""What Slack and Telegram refuse in a message, whom it would ping, and how it looks."""

import html
import json
import re
from itertools import combinations

SAFE_LINK = re.compile("(https?://|mailto:)", re.I)
STYLES = {"bold", "italic", "strikethrough"}


class Refusal(Exception):
    """A status, the platform's word for it, and perhaps Telegram's ``parameters``."""


def units(text):
    return text.encode("utf-16-le")


def leaves(fields):
    """The elements of Slack's rich text."""
    rich = [block for block in fields.get("blocks", ()) if block["type"] == "rich_text"]
    return [leaf for block in rich for each in block["elements"] for leaf in each["elements"]]


def check_slack(fields):
    text, blocks = fields.get("text", ""), fields.get("blocks", [])
    sections = [block["text"]["text"] for block in blocks if block["type"] == "section"]
    if not (text.strip() or blocks):
        raise Refusal(400, "no_text")
    if len(text) > 4000 or any(len(section) > 3000 for section in sections):
        raise Refusal(400, "msg_too_long")
    if not all([*sections, *(leaf["text"] for leaf in leaves(fields))]) or len(blocks) > 50:
        raise Refusal(400, "invalid_blocks")


def check_telegram(fields):
    length, entities = len(units(fields["text"])) // 2, fields.get("entities", [])
    if not fields["text"].strip():
        raise Refusal(400, "Bad Request: message text is empty")
    if length > 4096:
        raise Refusal(400, "Bad Request: message is too long")
    spans = [(each["type"], each["offset"], each["offset"] + each["length"]) for each in entities]
    if not all(0 <= start < end <= length for _, start, end in spans):
        raise Refusal(400, "Bad Request: can't parse entities")
    for (kind, start, end), (other, first, last) in combinations(spans, 2):
        is_nested = (start <= first and last <= end) or (first <= start and end <= last)
        may_nest = {kind, other} & STYLES and not {kind, other} & {"code", "pre"}
        if start < last and first < end and not (is_nested and may_nest):
            raise Refusal(400, "Bad Request: can't parse entities")


def dangers(fields):
    """What would ping, or lead elsewhere than to a web or mail address."""
    marks = [*leaves(fields), *fields.get("entities", ())]
    found = [each["url"] for each in marks if "url" in each and not SAFE_LINK.match(each["url"])]
    if "blocks" in fields:
        # Rich text is never parsed, but has elements for mentions.
        parsed = [fields["text"], *(b for b in fields["blocks"] if b["type"] != "rich_text")]
        found += [leaf for leaf in leaves(fields) if leaf["type"] not in ("text", "link")]
        return found + re.findall("<[!@#][^>]*>", json.dumps(parsed))
    text, kinds = fields["text"], ("code", "pre", "text_link")
    inert = [each for each in fields.get("entities", [])[:100] if each["type"] in kinds]
    for name in re.finditer(r"(?<![A-Za-z0-9])@\w+", text, re.ASCII):
        at = len(units(text[: name.start()])) // 2
        if not any(0 <= at - each["offset"] < each["length"] for each in inert):
            found.append(name[0])
    return found


def seen(fields):
    """What a person sees in a message. A button is in brackets."""
    if "blocks" not in fields:
        rows = fields.get("reply_markup", {}).get("inline_keyboard", [])
        return fields["text"] + "".join(f"[{b['text']}]" for row in rows for b in row)
    text = "".join(leaf["text"] for leaf in leaves(fields))
    for block in fields["blocks"]:
        if block["type"] == "section":
            text += html.unescape(block["text"]["text"])
        elif block["type"] == "actions":
            text += "".join(f"[{button['text']['text']}]" for button in block["elements"])
        elif block["type"] == "context":
            text += "\n\n" * bool(text) + html.unescape(block["elements"][0]["text"])
    return text
