"""OpenAI's Responses API on loopback. It refuses what the real one does. It has Claude's too."""

import json
import os
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from uuid import uuid4

USAGE = {"input_tokens": 90, "output_tokens": 10, "total_tokens": 100}
USAGE |= {
    "input_tokens_details": {"cached_tokens": 0},
    "output_tokens_details": {"reasoning_tokens": 0},
}


def says(text):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {
        "type": "message",
        "id": f"msg_{uuid4().hex}",
        "role": "assistant",
        "status": "completed",
        "content": content,
    }


def calls(name, /, **arguments):
    ids = {"id": f"fc_{uuid4().hex}", "call_id": f"call_{uuid4().hex}"}
    return {"type": "function_call", "name": name, "arguments": json.dumps(arguments), **ids}


def thinks(*paragraphs):
    parts = [{"type": "summary_text", "text": text} for text in paragraphs]
    return {
        "type": "reasoning",
        "id": f"rs_{uuid4().hex}",
        "summary": parts,
        "encrypted_content": "x",
    }


def summary():
    return {"type": "compaction", "id": f"cmp_{uuid4().hex}", "encrypted_content": "so far"}


def lines(request):
    """A request's input, in short."""

    def line(item):
        if item.get("type") == "function_call":
            return f"call {item['name']}"
        if item.get("type") in ("reasoning", "compaction"):
            return item["type"]
        content = item.get("content", item.get("output"))
        if isinstance(content, list):
            content = " ".join(
                part.get("text") or part.get("image_url") or part["file_data"] for part in content
            )
        return f"{item.get('role', 'result')}: {content}"

    return [line(item) for item in request["input"]]


def is_malformed(items):
    """A call or a result is alone, or reasoning is not followed by what it led to."""
    waiting = set()
    for item, following in zip(items, [*items[1:], {"role": "user"}], strict=True):
        kind = item.get("type")
        if kind == "function_call":
            waiting.add(item["call_id"])
        elif kind == "function_call_output":
            if item["call_id"] not in waiting:
                return True
            waiting.remove(item["call_id"])
        elif kind == "reasoning" and following.get("role") == "user":
            return True
    return bool(waiting)


class Slow(list):
    """An answer whose stream calls ``between`` after each piece of text. It ends on False."""

    def __init__(self, *items, between):
        super().__init__(items)
        self.between = between


class Incomplete(list):
    """An answer that has run into its limit of tokens."""


class Fails(NamedTuple):
    """An error. With the status 200 it is a failed response, or an ``event`` of a stream."""

    status: int
    code: str
    message: str = "no"
    event: str = "response.failed"


def _events(body):
    between = getattr(body["output"], "between", lambda words: None)
    yield {"type": "response.created", "response": body | {"output": [], "status": "in_progress"}}
    if error := body.get("error"):
        yield {"type": body["event"], **(error if body["event"] == "error" else {"response": body})}
        return
    for index, item in enumerate(body["output"]):
        where = {"output_index": index, "item_id": item["id"], "content_index": 0}
        added = item | {"summary": []} if item["type"] == "reasoning" else item
        yield {"type": "response.output_item.added", "item": added, **where}
        for number, part in enumerate(item.get("summary", ())):
            for words in re.findall(r"\s*\S+", part["text"]):
                delta = {"delta": words, "summary_index": number, **where}
                yield {"type": "response.reasoning_summary_text.delta", **delta}
        for words in (
            w for part in item.get("content", ()) for w in re.findall(r"\s*\S+", part["text"])
        ):
            yield {"type": "response.output_text.delta", "delta": words, **where}
            if between(words) is False:
                return
        for part in item.get("content", ()):
            for number, note in enumerate(part.get("annotations", ())):
                added = {"annotation": note, "annotation_index": number, **where}
                yield {"type": "response.output_text.annotation.added", **added}
            yield {
                "type": "response.output_text.done",
                "text": part["text"],
                "logprobs": [],
                **where,
            }
        yield {"type": "response.output_item.done", "item": item, **where}
    yield {"type": f"response.{body['status']}", "response": body}


def _anthropic_events(body):
    start = {"id": "msg_1", "type": "message", "role": "assistant", "model": body["model"]}
    usage = {"input_tokens": 90, "output_tokens": 1}
    yield {"type": "message_start", "message": start | {"content": [], "usage": usage}}
    for index, item in enumerate(body["output"]):
        if item["type"] == "message":
            block = {"type": "text", "text": ""}
            delta = {"type": "text_delta", "text": item["content"][0]["text"]}
        else:
            block = {"type": "tool_use", "id": item["call_id"], "name": item["name"], "input": {}}
            delta = {"type": "input_json_delta", "partial_json": item["arguments"]}
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    ending = {"delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 10}}
    yield from ({"type": "message_delta", **ending}, {"type": "message_stop"})


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, sent = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        server.requests.append(request := json.loads(sent))
        is_refused = is_malformed(request.get("input") or request["messages"]) or server.refuses(
            sent.decode()
        )
        answer = 400 if is_refused or not server.script else server.script.pop(0)
        answer = answer() if callable(answer) else answer
        if isinstance(answer, int):
            status, body = answer, {"error": {"message": "no", "type": "error"}}
        elif isinstance(answer, Fails):
            status, body = (
                answer.status,
                {"error": {"code": answer.code, "message": answer.message}},
            )
            if status == 200:
                body |= {"id": "resp_1", "object": "response", "created_at": 1, "output": []}
                body |= {"model": request["model"], "status": "failed", "event": answer.event}
        else:
            status, body = 200, {"id": f"resp_{uuid4().hex}", "object": "response", "created_at": 1}
            ending = "incomplete" if isinstance(answer, Incomplete) else "completed"
            body |= {"model": request["model"], "status": ending, "usage": USAGE}
            body["output"] = answer if isinstance(answer, list) else [answer]
        self.send_response(status)
        is_stream = request.get("stream") and status == 200
        self.send_header("Content-Type", "text/event-stream" if is_stream else "application/json")
        if status == 429:
            self.send_header("Retry-After", "500")
        self.end_headers()
        with suppress(ConnectionError):  # A stopped turn has hung up.
            events = (f"data: {json.dumps(event)}\n\n" for event in _events(body))
            if "messages" in request:
                own = _anthropic_events(body)
                events = (f"event: {each['type']}\ndata: {json.dumps(each)}\n\n" for each in own)
            for piece in events if is_stream else [json.dumps(body)]:
                self.wfile.write(piece.encode())

    def log_message(self, *arguments):
        pass


class MockModel(ThreadingHTTPServer):
    """``script`` has its next answers: an item, a list of them, a status, or a function for one."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.requests = [], []
        self.refuses = lambda text: False
        self.environment = {
            # Each new client would load the system's certificates, and the mock has no TLS.
            "SSL_CERT_FILE": "",
            "SSL_CERT_DIR": os.path.dirname(__file__),
            "OPENAI_BASE_URL": f"http://127.0.0.1:{self.server_port}/v1",
            "ANTHROPIC_BASE_URL": f"http://127.0.0.1:{self.server_port}",
            "ANTHROPIC_API_KEY": "none",
            "OPENAI_API_KEY": "none",
            "OPENAI_AGENTS_DISABLE_TRACING": "1",
        }
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *details):
        self.shutdown()
        self.server_close()
