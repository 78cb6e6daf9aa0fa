"""A chat endpoint on loopback that plays a script of faults."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.toys import PATIENCE


def completion(content, finish_reason="stop", *, tokens=None, logprobs=None, **message):
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": content, **message},
        "finish_reason": finish_reason,
        "logprobs": logprobs,
    }
    usage = tokens and {"prompt_tokens": tokens[0], "completion_tokens": tokens[1]}
    return 200, {"id": "1", "object": "chat.completion", "model": "m", "choices": [choice], "usage": usage}, {}


def failure(status, message="no", code=None, **headers):
    return status, {"error": {"message": message, "type": code, "code": code}}, headers


class Server(ThreadingHTTPServer):
    """Replies with each entry of `script` in turn, then with `reply`: a reply, or a function to make one."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.script, self.requests, self.times, self.keys = [], [], [], []
        self.reply = lambda request: completion(prompt_of(request).upper())
        self.lock, self.closing = threading.Lock(), threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def hang(self, request):
        self.closing.wait(PATIENCE)
        return completion("too late")

    def handle_error(self, request, address):
        """A client that has timed out has closed its socket."""


def prompt_of(request):
    return request["messages"][0]["content"]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append(request)
            server.times.append(time.monotonic())
            server.keys.append(self.headers["Authorization"])
            step = server.script.pop(0) if server.script else server.reply
        status, body, headers = step(request) if callable(step) else step
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {
            "Content_Type": "application/json",
            "Content_Length": len(data),
            **headers,
        }.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass
