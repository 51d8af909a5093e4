"""The APIs of Slack and Telegram on loopback, with their documented limits."""

import html
import json
import re
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from time import monotonic
from urllib.parse import parse_qsl, urlsplit

from chat_state.testing.helpers import wait_until

POSTS, EDITS = ("chat.postMessage", "sendMessage"), ("chat.update", "editMessageText")
IDENTITY = {"user_id": "UBOT", "bot_id": "B1", "team_id": "T1", "channel": {"id": "C1"}}
IDENTITY["user"] = {"id": "U1", "name": "test", "profile": {}}


class Refusal(Exception):
    """A status, and the platform's word for it."""


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, url = self.rfile.read(int(self.headers["Content-Length"] or 0)), urlsplit(self.path)
        fields = (
            json.loads(body) if body[:1] == b"{" else dict(parse_qsl(body.decode() or url.query))
        )
        method, status = url.path.rsplit("/", 1)[-1], 200
        try:
            with self.server.mutex:
                answer = self.server.answer(method, fields)
        except Refusal as refusal:
            code, reason = refusal.args
            answer = {"ok": False, "error": reason, "description": reason, "error_code": code}
            answer["parameters"] = {"retry_after": self.server.retry_after}
            status = 200 if "." in method and code < 429 else code
        if answer is not None:
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After", str(self.server.retry_after))
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST

    def log_message(self, *arguments):
        pass


def _units(text):
    return text.encode("utf-16-le")


def _check_limits(method, fields):
    text, blocks = fields.get("text", ""), fields.get("blocks", [])
    sections = [block["text"]["text"] for block in blocks if block["type"] == "section"]
    if not (text.strip() or blocks):
        raise Refusal(400, "no_text")
    length, limit = (len(text), 4000) if "." in method else (len(_units(text)) // 2, 4096)
    if length > limit or any(len(section) > 3000 for section in sections):
        raise Refusal(400, "msg_too_long")


def _pings(method, fields):
    if "." in method:
        return re.findall("<[!@#][^>]*>", json.dumps(fields))
    plain = bytearray(_units(fields["text"]))
    for code in fields.get("entities", [])[:100]:
        start, length = 2 * code["offset"], 2 * code["length"]
        plain[start : start + length] = bytes(length)
    return re.findall(r"\B@\w+", plain.decode("utf-16-le"))


class MockAPI(ThreadingHTTPServer):
    """``script[method]`` has what its next calls meet: None, a ``Refusal``, or "lost" answers."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.mutex = f"http://127.0.0.1:{self.server_port}/", threading.Lock()
        self.calls, self.messages, self.pings, self.admins = [], {}, [], []
        self.script, self.retry_after = defaultdict(list), 1
        self.gap, self.too_fast, self._last = 0, 0, {}
        """With a ``gap``, calls of one method for one chat must be so many seconds apart."""
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *details):
        self.shutdown()
        self.server_close()

    def answer(self, method, fields):
        fate = self.script[method].pop(0) if self.script[method] else None
        if isinstance(fate, Refusal):
            raise fate
        id_ = fields.get("ts") or fields.get("message_id")
        if method in POSTS + EDITS:
            _check_limits(method, fields)
            self._check_rate(method, fields.get("channel") or fields["chat_id"])
            self.pings += _pings(method, fields)
        if method in POSTS:
            id_ = f"9.{len(self.calls)}" if "." in method else len(self.calls) + 100
        elif method in EDITS and id_ not in self.messages:
            raise Refusal(400, "message_not_found")
        elif method == "editMessageText" and self._shown(fields) == self._shown(self.messages[id_]):
            raise Refusal(400, "Bad Request: message is not modified")
        if method in POSTS + EDITS:
            self.messages[id_] = fields
        elif method in ("chat.delete", "deleteMessage"):
            del self.messages[id_]
        self.calls.append((method, fields))
        status = "administrator" if fields.get("user_id") in self.admins else "member"
        answer = {
            "ok": True,
            "ts": id_,
            "result": {"message_id": id_, "status": status},
            **IDENTITY,
        }
        answer["messages"] = [each | {"ts": ts} for ts, each in self.messages.items()]
        return None if fate == "lost" else answer

    def _shown(self, fields):
        return fields["text"], fields.get("reply_markup")

    def _check_rate(self, *what):
        if monotonic() - self._last.get(what, -self.gap) < self.gap:
            self.too_fast += 1
            raise Refusal(429, "ratelimited")
        self._last[what] = monotonic()

    def sent(self, method, at_least=0):
        def found():
            return [fields for name, fields in self.calls if name == method]

        wait_until(lambda: len(found()) >= at_least, 90)
        return found()

    def chat(self):
        """What a person now sees in each message. A button is in brackets."""

        def seen(fields):
            if "blocks" not in fields:
                rows = fields.get("reply_markup", {}).get("inline_keyboard", [])
                return fields["text"] + "".join(f"[{b['text']}]" for row in rows for b in row)
            section, *rest = fields["blocks"]
            elements = [element["text"] for block in rest for element in block["elements"]]
            more = (f"\n\n{e}" if isinstance(e, str) else f"[{e['text']}]" for e in elements)
            return html.unescape(section["text"]["text"] + "".join(more))

        with self.mutex:
            return [seen(fields) for fields in self.messages.values()]

    def tokens(self):
        return re.findall(r"cs_[\w-]{21}", json.dumps(list(self.messages.values())))
