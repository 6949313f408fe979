"""The plumbing of the stand-in servers: requests, refusals, and repositories in memory."""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, urlsplit


class Refusal(Exception):
    def __init__(self, status, message, code=None, headers=None):
        headers = {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {}) | (headers or {})
        self.answer = status, {"error": message}, headers


@dataclass
class Repo:
    private: bool = False
    gated: bool = False
    commits: dict = field(default_factory=dict)
    refs: dict = field(default_factory=dict)
    """The commit of each branch, and of each pull request's `refs/pr/N`."""
    tags: dict = field(default_factory=dict)
    pull_requests: list = field(default_factory=list)

    @property
    def files(self):
        return self.commits[self.refs["main"]]

    def commit(self, files, ref="main"):
        self.refs[ref] = os.urandom(20).hex()
        self.commits[self.refs[ref]] = dict(files)
        return self.refs[ref]

    def at(self, revision):
        commit = (self.tags | self.refs).get(revision, revision)
        if commit not in self.commits:
            raise Refusal(404, f"Invalid rev id: {revision}", "RevisionNotFound")
        return commit, self.commits[commit]


@dataclass
class Request:
    method: str
    path: str
    headers: dict
    body: bytes
    query: dict = field(default_factory=dict)
    status: int = 0
    answered: int = 0
    """Bytes of the answer's body."""


@dataclass
class Fault:
    pattern: str
    answer: tuple | None
    times: float
    skip: int
    applied: bool


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def oid(path, data):
    return sha256(data) if is_large(path) else hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def is_large(path):
    return path.endswith((".safetensors", ".bin", ".gguf", ".parquet"))


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def respond(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        address = urlsplit(self.path)
        request = Request(self.command, address.path, headers, self.read_body(), dict(parse_qsl(address.query)))
        if (answer := self.server.hub.answer(request)) is None:
            self.close_connection = True
            return
        request.status, body, headers = answer
        if not isinstance(body, bytes):
            body, headers = json.dumps(body).encode(), headers | {"Content-Type": "application/json"}
        request.answered = len(body) * (self.command != "HEAD")
        self.send_response(request.status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: request.answered])
        self.close_connection |= "Content-Length" in headers  # a planted length: the connection drops in the body

    do_GET = do_HEAD = do_POST = do_PUT = respond

    def read_body(self):
        if "chunked" not in self.headers.get("Transfer-Encoding", ""):
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while length := int(self.rfile.readline(), 16):
            body += self.rfile.read(length + 2)[:-2]
        self.rfile.readline()
        return body

    def handle(self):
        with suppress(ConnectionError):  # the client has read enough, or was killed
            super().handle()

    def log_message(self, *_):
        pass
