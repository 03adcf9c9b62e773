"""A stand-in for the Hugging Face Hub on loopback, which serves folders to the real client."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models = {}  # "owner/name" -> the folder of COMMIT
        self.later = {}  # Other commits, of any model -> folder
        self.refs = {"main": COMMIT}
        self.after_listing = lambda: None
        self.lists_sizes = True
        self.forbidden = set()  # File names.
        self.downloads = []  # Of whole files.


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        owner, name, *rest = urlsplit(self.path).path.removeprefix("/api/models").strip("/").split("/")
        revision, file = unquote(rest[1]) if rest else "main", "/".join(rest[2:])
        commit = hub.refs.get(revision, revision)
        folder = {COMMIT: hub.models.get(f"{owner}/{name}"), **hub.later}.get(commit)
        if f"{owner}/{name}" not in hub.models:
            self._send(404, b"{}", {"X-Error-Code": "GatedRepo" if name == "gated" else "RepoNotFound"})
        elif folder is None:
            self._send(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        elif self.path.startswith("/api/"):
            paths = [path for path in folder.rglob("*") if path.is_file()]
            files = [{"rfilename": str(path.relative_to(folder)), "size": path.stat().st_size} for path in paths]
            if not hub.lists_sizes:
                files = [{"rfilename": file["rfilename"]} for file in files]
            hub.after_listing()
            self._send(200, json.dumps({"id": f"{owner}/{name}", "sha": commit, "siblings": files}).encode(), {})
        elif file in hub.forbidden:
            self._send(403, b"{}", {"X-Error-Code": "GatedRepo"})
        else:
            data = (folder / file).read_bytes()
            headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(data).hexdigest()}
            if start := re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", "")):
                return self._send(206, data[: int(start[1]) + 1], headers)
            if self.command == "GET":
                hub.downloads.append(file)
            self._send(200, data, headers)

    do_HEAD = do_GET

    def _send(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass
