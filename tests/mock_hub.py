"""A loopback server that serves one checkpoint as the Hugging Face Hub does, and can misbehave on request."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class MockHub(ThreadingHTTPServer):
    """Small files come from /resolve; weights redirect to a second host name, as they do to the Hub's CDN."""

    def __init__(self, folder, repo_id, revision):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.prefix, self.revision = f"/{repo_id}/resolve/{revision}/", revision
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []  # (method, file name or path, Range header)
        self.refuse_with = None  # an HTTP status for every request
        self.hiccups = {}  # (method, file name) -> the HTTP statuses of its next requests
        self.corrupt = set()  # files served as zeros
        self.cut_once = set()  # files whose next transfer is dropped half way
        self.stall = set()  # files whose transfer pauses half way, until `resume` is set
        self.stalled, self.resume = threading.Event(), threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def downloads(self):
        return [name for method, name, _ in self.requests if method == "GET"]

    def stop(self):
        self.resume.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Tests kill clients in mid-transfer."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, from_cdn = self.server, self.path.startswith("/cdn/")
        name = self.path.removeprefix("/cdn/").removeprefix(hub.prefix).partition("?")[0]
        hub.requests.append((self.command, name, self.headers["Range"]))
        if hub.refuse_with:
            return self._reply(hub.refuse_with, {"Content-Length": 0})
        if statuses := hub.hiccups.get((self.command, name)):
            return self._reply(statuses.pop(0), {"Content-Length": 0})
        if name not in hub.files:
            return self._reply(404, {"X-Error-Code": "EntryNotFound", "Content-Length": 0})
        body = hub.files[name]
        etag = f'"{hashlib.sha256(body).hexdigest()}"'
        headers = {"X-Repo-Commit": hub.revision, "Accept-Ranges": "bytes"}
        if name.endswith(".safetensors") and not from_cdn:
            location = f"http://localhost:{hub.server_port}/cdn/{name}?Signature=secret"
            linked = {"Location": location, "X-Linked-Etag": etag, "X-Linked-Size": len(body), "Content-Length": 0}
            return self._reply(302, headers | linked)
        start = int((self.headers["Range"] or "bytes=0-").removeprefix("bytes=").partition("-")[0])
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(body) - 1}/{len(body)}"
        self._reply(206 if start else 200, headers | {"ETag": etag, "Content-Length": len(body) - start})
        if self.command == "GET":
            self._send(name, (bytes(len(body)) if name in hub.corrupt else body)[start:])
        return None

    do_HEAD = do_GET

    def _reply(self, status, headers):
        self.send_response(status)
        for key, value in headers.items():
            self.send_header(key, str(value))
        self.end_headers()

    def _send(self, name, body):
        hub, half = self.server, len(body) // 2
        self.wfile.write(body[:half])
        if name in hub.cut_once:
            hub.cut_once.remove(name)
            return
        if name in hub.stall:
            hub.stalled.set()
            hub.resume.wait(60)
        self.wfile.write(body[half:])

    def log_message(self, *arguments):
        pass
