"""OpenAI's Responses API on loopback. Like the real one, it refuses a call without its result."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from uuid import uuid4


def says(text):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {
        "type": "message",
        "id": f"msg_{uuid4().hex}",
        "role": "assistant",
        "status": "completed",
        "content": content,
    }


def calls(name, **arguments):
    ids = {"id": f"fc_{uuid4().hex}", "call_id": f"call_{uuid4().hex}"}
    return {"type": "function_call", "name": name, "arguments": json.dumps(arguments), **ids}


def lines(request):
    """A request's input, in short."""

    def line(item):
        if item.get("type") == "function_call":
            return f"call {item['name']}"
        content = item.get("content", item.get("output"))
        if isinstance(content, list):
            content = " ".join(part.get("text") or part["image_url"] for part in content)
        return f"{item.get('role', 'result')}: {content}"

    return [line(item) for item in request["input"]]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        asked, answered = (
            sorted(item["call_id"] for item in request["input"] if item.get("type") == kind)
            for kind in ("function_call", "function_call_output")
        )
        answer = self.server.script.pop(0) if asked == answered and self.server.script else 400
        if isinstance(answer, int):
            status, body = answer, {"error": {"message": "no", "type": "error"}}
        else:
            status, body = 200, {"id": f"resp_{uuid4().hex}", "object": "response", "created_at": 1}
            body |= {"model": request["model"], "status": "completed"}
            body["output"] = answer if isinstance(answer, list) else [answer]
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("x-should-retry", "false")  # So that the client leaves it to us.
        if status == 429:
            self.send_header("Retry-After", "500")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


class MockModel(ThreadingHTTPServer):
    """``script`` has its next answers: an output item, a list of them, or a status."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.requests = [], []
        self.environment = {
            "OPENAI_BASE_URL": f"http://127.0.0.1:{self.server_port}/v1",
            "OPENAI_API_KEY": "none",
            "OPENAI_AGENTS_DISABLE_TRACING": "1",
        }
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *details):
        self.shutdown()
        self.server_close()
