"""The APIs of Slack and Telegram on loopback, with their documented limits."""

import json
import re
import threading
from collections import defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from time import monotonic, time
from urllib.parse import parse_qsl, urlsplit

from chat_state.testing.helpers import wait_until
from tests.support.platform_rules import Refusal, check_slack, check_telegram, dangers, seen

POSTS, EDITS = ("chat.postMessage", "sendMessage"), ("chat.update", "editMessageText")
DELETIONS, LOOKUPS = (
    ("chat.delete", "deleteMessage"),
    ("conversations.replies", "conversations.history"),
)
IDENTITY = {"user_id": "UBOT", "bot_id": "B1", "team_id": "T1", "channel": {"id": "C1"}}
IDENTITY["user"] = {"id": "U1", "name": "test", "profile": {}}
PAGE = 15  # As for a distributed app.


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, url = self.rfile.read(int(self.headers["Content-Length"] or 0)), urlsplit(self.path)
        in_path = re.search(r"/bot([^/]+)/", url.path)
        token = in_path[1] if in_path else self.headers.get("Authorization", "").split(" ")[-1]
        if url.path.startswith(("/file/", "/files/")):
            self._send_file(url.path.rsplit("/", 1)[-1], token)
            return
        fields = (
            json.loads(body) if body[:1] == b"{" else dict(parse_qsl(body.decode() or url.query))
        )
        method, status = url.path.rsplit("/", 1)[-1], 200
        try:
            with self.server.mutex:
                answer = self.server.answer(method, fields | {"token": token})
        except Refusal as refusal:
            code, reason, *more = refusal.args
            answer = {"ok": False, "error": reason, "description": reason, "error_code": code}
            answer["parameters"] = more[0] if more else {"retry_after": self.server.retry_after}
            status = 200 if "." in method and code < 429 else code
        if answer is not None:
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After", str(self.server.retry_after))
            self.end_headers()
            with suppress(ConnectionError):  # The caller was killed.
                self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST

    def _send_file(self, name, token):
        self.server.calls.append(("download", {"name": name, "token": token}))
        pieces = self.server.files.get(name)
        self.send_response(200 if pieces else 302)
        self.send_header("Location", "/files/sign-in")
        self.end_headers()
        with suppress(ConnectionError):
            for piece in pieces or ():
                self.wfile.write(piece)

    def log_message(self, *arguments):
        pass


class MockAPI(ThreadingHTTPServer):
    """``script[method]`` has what its next calls meet: None, a ``Refusal``, or "lost" answers."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.mutex = f"http://127.0.0.1:{self.server_port}/", threading.Lock()
        self.calls, self.messages, self.pings, self.admins = [], {}, [], []
        self.script, self.retry_after = defaultdict(list), 1
        self.deleted_threads, self.paths = [], {}
        self.files, self.supergroups = {}, {}
        """By name: a file's pieces. By a group's id: that of the supergroup that it has become."""
        self.gap, self.too_fast, self._last = 0, 0, {}
        """With a ``gap``, calls that share a rate limit must be so many seconds apart."""
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *details):
        self.shutdown()
        self.server_close()

    def answer(self, method, fields):
        fate = self.script[method].pop(0) if self.script[method] else None
        if isinstance(fate, Refusal):
            raise fate
        id_ = fields.get("ts") or fields.get("message_id")
        self._check(method, fields, id_)
        if method in POSTS:
            id_ = f"{time():.6f}" if "." in method else len(self.calls) + 100
        if method in POSTS + EDITS:
            self.messages[id_] = fields
        elif method in DELETIONS:
            del self.messages[id_]
        self.calls.append((method, fields))
        status = "administrator" if fields.get("user_id") in self.admins else "member"
        result = {"message_id": id_, "status": status, "file_path": f"x/{fields.get('file_id')}"}
        answer = {"ok": True, "ts": id_, "result": result, **IDENTITY}
        if method == "chat.postMessage":  # With its thread gone, Slack posts in the channel.
            is_there = fields.get("thread_ts") not in (None, *self.deleted_threads)
            answer["message"] = {"thread_ts": fields["thread_ts"]} if is_there else {}
        if method == "oauth.v2.access":
            answer |= {"token_type": "bot", "access_token": "new", "refresh_token": "r2"}
            answer["expires_in"] = 43200
        result["file_path"] = self.paths.get(fields.get("file_id"), result["file_path"])
        answer["file"] = {"url_private": f"{self.url}files/{fields.get('file')}"}
        return None if fate == "lost" else answer | self._page(method, fields)

    def _check(self, method, fields, id_):
        chat = fields.get("channel") or fields.get("chat_id")
        if chat in self.supergroups:
            moved = {"migrate_to_chat_id": self.supergroups[chat]}
            raise Refusal(400, "Bad Request: group chat was upgraded to a supergroup chat", moved)
        if method == "sendMessageDraft" and (chat < 0 or not fields["draft_id"]):
            raise Refusal(400, "Bad Request: TEXTDRAFT_PEER_INVALID")
        if method == "assistant.threads.setStatus" and not fields.get("thread_ts"):
            raise Refusal(400, "invalid_thread_ts")
        if method in (*POSTS, *EDITS, "sendMessageDraft"):
            (check_slack if "." in method else check_telegram)(fields)
            self._check_rate(method, fields["token"], method != "chat.update" and chat)
            self.pings += dangers(fields)
        if method in EDITS + DELETIONS:
            old = self.messages.get(id_, {})
            if (old.get("token"), old.get("channel") or old.get("chat_id")) != (
                fields["token"],
                chat,
            ):
                raise Refusal(400, "message_not_found")
            shown = ("text", "entities", "reply_markup")
            if method == "editMessageText" and all(old.get(n) == fields.get(n) for n in shown):
                raise Refusal(400, "Bad Request: message is not modified")

    def _check_rate(self, *what):
        if monotonic() - self._last.get(what, -self.gap) < self.gap:
            self.too_fast += 1
            raise Refusal(429, "ratelimited")
        self._last[what] = monotonic()

    def _page(self, method, fields):
        found = [each | {"ts": ts} for ts, each in self.messages.items()]
        if method not in LOOKUPS:
            return {"messages": found} if method == "history" else {}
        found = [each for each in found if float(each["ts"]) > float(fields.get("oldest", 0))]
        end = int(fields.get("cursor", 0)) + PAGE
        more = {"next_cursor": str(end) if end < len(found) else ""}
        return {"messages": found[end - PAGE : end], "response_metadata": more}

    def sent(self, method, at_least=0):
        def found():
            return [fields for name, fields in self.calls if name == method]

        wait_until(lambda: len(found()) >= at_least, 90)
        return found()

    def chat(self):
        """What a person now sees in each message."""
        with self.mutex:
            return [seen(fields) for fields in self.messages.values()]

    def tokens(self):
        return re.findall(r"cs_[\w-]{21}", json.dumps(list(self.messages.values())))
