"""A server on the loopback address that answers huggingface_hub's own client as the hub does."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

_ROUTES = {
    "info": r"/api/models/(?P<repo>[^/]+/[^/]+)(/revision/(?P<revision>[^/]+))?",
    "tree": r"/api/models/(?P<repo>[^/]+/[^/]+)/tree/(?P<revision>[^/]+)/?",
    "file": r"/(?P<repo>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<file>.+)",
}


class Hub:
    def __init__(self):
        self.revisions, self.files = {}, {}
        self.gated, self.cut, self.sent = set(), set(), []
        self.stale_index = None
        """A commit that the index names, whatever is served."""

    def push(self, repo, files, branch="main"):
        """`files` has the content of each, by name. Returns the commit."""
        commit = _hash(repr([repo, files]).encode())
        self.files[commit] = dict(files)
        self.revisions.setdefault(repo, {}).update({branch: commit, commit: commit})
        return commit

    def answer(self, path):
        """A status, headers and a body, and the file's name if it is one."""
        found = ((route, re.fullmatch(pattern, path)) for route, pattern in _ROUTES.items())
        route, asked = next(((route, match.groupdict()) for route, match in found if match), (None, {}))
        if asked.get("repo") not in self.revisions:
            return 401, {"X-Error-Code": "RepoNotFound"}, b"", None
        if not (commit := self.revisions[asked["repo"]].get(unquote(asked["revision"] or "main"))):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b"", None
        files = self.files[commit]
        if route == "info":
            return 200, {}, json.dumps({"id": asked["repo"], "sha": self.stale_index or commit}).encode(), None
        if route == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(each), "oid": _hash(each)} for name, each in files.items()
            ]
            return 200, {}, json.dumps(tree).encode(), None
        if asked["repo"] in self.gated:  # anyone may list such a model's files
            return 401, {"X-Error-Code": "GatedRepo"}, b"", None
        if (content := files.get(name := unquote(asked["file"]))) is None:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b"", None
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{_hash(content)}"'}, content, name


def _hash(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


@contextmanager
def running_hub(cache):
    """Points the client of this process at a new `Hub`, with a cache of its own and no token."""
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body, name = hub.answer(urlsplit(self.path).path)
            self.send_response(status)
            for key, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(key, value)
            self.end_headers()
            if self.command == "GET":
                hub.sent.append(name)
                self.wfile.write(body[: len(body) // 2] if name in hub.cut else body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        try:
            with mock.patch.multiple(constants, **settings), mock.patch.dict("os.environ", no_proxy="127.0.0.1"):
                yield hub
        finally:
            server.shutdown()
