"""A loopback server with GitHub's release addresses and redirects, which can misbehave on request."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REPO, TAG = "owner/models", "v1+a"
_LATEST, _TAGGED = f"/{REPO}/releases/latest/download/", f"/{REPO}/releases/download/v1%2Ba/"


class MockGitHub(ThreadingHTTPServer):
    """`latest` redirects to the tag, and the tag to a signed address, good for one use, under another host name."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.base_url = self.url + _TAGGED
        self.storage = f"http://localhost:{self.server_port}"
        self.assets = {}
        self.headers_seen, self.downloads = [], []  # a download is (asset, Range header)
        self.faults = {}  # by asset, one for each transfer: an HTTP status, "cut", "stall" or "shift"
        self.ignores_range = False
        self.signatures = set()
        self.stalled, self.resume = threading.Event(), threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def publish(self, folder):
        self.assets = {path.name: path.read_bytes() for path in folder.iterdir()}

    def stop(self):
        self.resume.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients hang up in mid-transfer."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.headers_seen.append(str(self.headers))
        path, _, signature = self.path.partition("?")
        asset = path.rpartition("/")[2]
        if path == _LATEST + asset:
            self._reply(302, Location=server.base_url + asset)
        elif path == _TAGGED + asset and asset in server.assets:
            server.signatures.add(signature := f"sig=secret%2F{len(server.headers_seen)}")
            self._reply(302, Location=f"{server.storage}/storage/{asset}?{signature}")
        elif signature in server.signatures:
            server.signatures.remove(signature)
            self._serve(asset)
        else:
            self._reply(404)

    def _serve(self, asset):
        server, asked = self.server, self.headers["Range"]
        server.downloads.append((asset, asked))
        fault = server.faults[asset].pop(0) if server.faults.get(asset) else None
        if isinstance(fault, int):
            self._reply(fault)
            return
        body = server.assets[asset]
        start = 0 if server.ignores_range or not asked else int(asked[len("bytes=") : -1]) + (fault == "shift")
        extent = {"Content-Range": f"bytes {start}-{len(body) - 1}/{len(body)}"} if start else {}
        self._reply(206 if start else 200, len(body) - start, **extent)
        middle = (start + len(body)) // 2
        self.wfile.write(body[start:middle])
        if fault == "stall":
            server.stalled.set()
            server.resume.wait(60)
        if fault != "cut":
            self.wfile.write(body[middle:])

    def _reply(self, status, length=0, **headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": length}).items():
            self.send_header(key, str(value))
        self.end_headers()

    def log_message(self, *arguments):
        pass
