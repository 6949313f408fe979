"""A stand-in for the Hugging Face Hub on 127.0.0.1, for the real client: downloads, Git LFS and Xet uploads."""

import os
import re
import socket
import threading
import time
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote

import pytest
from huggingface_hub import constants, hf_api, set_client_factory
from huggingface_hub.utils import _http, httpx

from tests.support.stand_in_http import Fault, Handler, Refusal, Repo, is_large, oid, sha256
from tests.support.stand_in_refs import RefRoutes
from tests.support.stand_in_uploads import UploadRoutes

TOKEN = "hf_standInDummyTokenThatOpensNothing00"
REPO = r"([\w.-]+/[\w.-]+)"


class StandInHub(UploadRoutes, RefRoutes):
    """`TOKEN` belongs to the user "me", who may write under `owners`. Change the client's settings through `patch`."""

    def __init__(self, home):
        self.home, self.repos, self.objects, self.xorbs = home, {}, {}, {}
        self.requests, self.faults, self.waits = [], [], []
        self.owners, self.role, self.honours_ranges = {"me", "team"}, "write", True
        self.on_request = lambda request: None
        self._lock = threading.Lock()
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.server.hub = self
        self.url = self.storage_url = f"http://127.0.0.1:{self.server.server_port}"
        self.other_hosts = []

    def put(self, repo_id, files, ref="main", **settings):
        """Commit a folder's files, or a dict of them, with no request made. Returns the commit."""
        if isinstance(files, Path):
            files = {
                path.relative_to(files).as_posix(): path.read_bytes() for path in files.rglob("*") if path.is_file()
            }
        self.objects |= {sha256(data): data for path, data in files.items() if is_large(path)}
        return self.repos.setdefault(repo_id, Repo(**settings)).commit(files, ref)

    def fail(self, pattern, status, message="planted fault", times=1, skip=0, applied=False, headers=None):
        """Answer requests whose "METHOD /path" matches with `status`, or for None by hanging up.

        An `applied` request takes effect first, as when a gateway times out. A message in bytes is an HTML page.
        """
        if isinstance(message, bytes):
            answer = status, message, {"Content-Type": "text/html"}
        else:
            answer = status and Refusal(status, message, headers=headers).answer
        self.faults.append(Fault(pattern, answer, times, skip, applied))

    def seen(self, pattern):
        return [request for request in self.requests if re.search(pattern, f"{request.method} {request.path}")]

    def environment(self, xet=False):
        """For a subprocess. Nothing is left in it that could lead to another host, token or cache."""
        foreign = re.compile(r"HF_|HUGGING|TRANSFORMERS_|.*_proxy$", re.IGNORECASE)
        return {name: value for name, value in os.environ.items() if not foreign.match(name)} | {
            "HF_ENDPOINT": self.url,
            "HF_INFERENCE_ENDPOINT": self.url,
            "HF_XET_DATA_DEFAULT_CAS_ENDPOINT": self.url,
            "HF_HOME": str(self.home),
            "HF_TOKEN": TOKEN,
            "HF_HUB_DISABLE_XET": str(int(not xet)),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_UPDATE_CHECK": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",  # datasets would tell another host of each load
            "HF_XET_TELEMETRY_ENABLED": "0",
            "HF_XET_XORB_COMPRESSION_POLICY": "none",
            "HF_XET_CLIENT_RETRY_BASE_DELAY": "1ms",
            "HF_XET_CLIENT_RETRY_MAX_ATTEMPTS": "1",
        }

    def aim_client(self, url):
        """The client reads its endpoint when it is imported, so in this process the copies are changed too."""
        self.patch.setenv("HF_ENDPOINT", url)
        self.patch.setattr(constants, "ENDPOINT", url)
        self.patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        self.patch.setattr(hf_api.api, "endpoint", url)

    def answer(self, request):
        """Status, body and headers, or None to hang up."""
        line = f"{request.method} {request.path}"
        self.on_request(request)
        with self._lock:
            self.requests.append(request)
            for fault in self.faults:
                if fault.times and re.search(fault.pattern, line):
                    fault.skip -= 1
                    if fault.skip < 0:
                        fault.times -= 1
                        if fault.applied:
                            self._route(request, line)
                        return fault.answer
            return self._route(request, line)

    def _route(self, request, line):
        try:
            for pattern, method in ROUTES.items():
                if match := re.fullmatch(pattern, line):
                    answer = method(self, request, *(unquote(part or "main") for part in match.groups()))
                    return answer if isinstance(answer, tuple) else (200, answer, {})
            raise Refusal(404, "Sorry, we can't find the page you are looking for.")
        except Refusal as refusal:
            return refusal.answer

    def _signed_in(self, request, required=False):
        given = request.headers.get("authorization")
        if required and given != f"Bearer {TOKEN}":
            raise Refusal(401, "Invalid credentials in Authorization header")
        return given == f"Bearer {TOKEN}"

    def _may_write(self, request, repo_id):
        return self._signed_in(request, required=True) and self.role != "read" and repo_id.split("/")[0] in self.owners

    def _repo(self, request, repo_id, write=False):
        repo, signed_in = self.repos.get(repo_id), self._signed_in(request)
        if repo is None or (repo.private and not signed_in):
            raise Refusal(404 if signed_in else 401, "Repository not found", "RepoNotFound")
        if write and not self._may_write(request, repo_id):
            raise Refusal(403, "You have read access but not the required permissions for this operation")
        return repo

    def whoami(self, request):
        self._signed_in(request, required=True)
        orgs = [{"name": name, "roleInOrg": "write"} for name in self.owners - {"me"}]
        return {"name": "me", "orgs": orgs, "auth": {"accessToken": {"role": self.role}}}

    def info(self, request, repo_id, revision):
        repo = self._repo(request, repo_id)
        commit, files = repo.at(revision)
        access = {"private": repo.private, "gated": "manual" if repo.gated else False}
        return {"id": repo_id, "sha": commit, "siblings": [{"rfilename": name} for name in files]} | access

    def auth_check(self, request, repo_id):
        self._repo(request, repo_id, write=True)
        return {}

    def _entries(self, request, repo_id, revision):
        """Every file and folder, by its path."""
        entries = {}
        for path, data in self._repo(request, repo_id).at(revision)[1].items():
            for folder in map(str, PurePosixPath(path).parents[:-1]):
                entries[folder] = {"type": "directory", "path": folder, "oid": "0" * 40}
            large = {"lfs": {"oid": sha256(data), "size": len(data), "pointerSize": 130}} if is_large(path) else {}
            entries[path] = {"type": "file", "path": path, "size": len(data), "oid": oid(path, data)[:40]} | large
        return entries

    def tree(self, request, repo_id, revision, folder=""):
        entries, prefix = self._entries(request, repo_id, revision), f"{folder}/" if folder else ""
        if folder and entries.get(folder, {}).get("type") != "directory":
            raise Refusal(404, f"{folder} does not exist", "EntryNotFound")
        recursive = request.query.get("recursive", "").lower() in ("true", "1")
        inside = (path for path in entries if path.startswith(prefix))
        return [entries[path] for path in inside if recursive or "/" not in path.removeprefix(prefix)]

    def paths_info(self, request, repo_id, revision):
        entries = self._entries(request, repo_id, revision)
        return [entries[path] for path in parse_qs(request.body.decode())["paths"] if path in entries]

    def resolve(self, request, repo_id, revision, path):
        repo = self._repo(request, repo_id)
        if repo.gated and repo_id.split("/")[0] not in self.owners:
            raise Refusal(403, f"Access to model {repo_id} is restricted.", "GatedRepo")
        commit, files = repo.at(revision)
        if path not in files:
            raise Refusal(404, "Entry not found", "EntryNotFound", {"X-Repo-Commit": commit})
        data, headers = files[path], {"X-Repo-Commit": commit, "ETag": f'"{oid(path, files[path])}"'}
        if not is_large(path):
            return 200, data, headers
        linked = {"X-Linked-Etag": headers["ETag"], "X-Linked-Size": str(len(data))}
        return 302, b"", headers | linked | {"Location": f"{self.storage_url}/cdn/{commit}/{sha256(data)}"}

    def download(self, request, commit, digest):
        """Some clients follow a redirect to the same host, and then look for the commit here."""
        data, headers = self.objects[digest], {"ETag": f'"{digest}"', "X-Repo-Commit": commit}
        if self.honours_ranges and (match := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("range", ""))):
            first, last = int(match[1]), min(int(match[2] or len(data)), len(data) - 1)
            if first > last:
                raise Refusal(416, "Range Not Satisfiable")
            return 206, data[first : last + 1], headers | {"Content-Range": f"bytes {first}-{last}/{len(data)}"}
        return 200, data, headers


ROUTES = {
    r"GET /api/whoami-v2": StandInHub.whoami,
    r"POST /api/repos/create": StandInHub.create,
    r"POST /api/validate-yaml": StandInHub.validate,
    rf"GET /api/(?:models|datasets)/{REPO}(?:/revision/(.+))?": StandInHub.info,
    rf"GET /api/models/{REPO}/auth-check/write": StandInHub.auth_check,
    rf"GET /api/(?:models|datasets)/{REPO}/tree/([^/]+)/?": StandInHub.tree,
    rf"GET /api/(?:models|datasets)/{REPO}/tree/([^/]+)/(.+)": StandInHub.tree,
    rf"POST /api/datasets/{REPO}/paths-info/([^/]+)": StandInHub.paths_info,
    rf"GET /api/models/{REPO}/refs": StandInHub.list_refs,
    rf"POST /api/models/{REPO}/branch/(.+)": StandInHub.create_branch,
    rf"POST /api/models/{REPO}/tag/(.+)": StandInHub.create_tag,
    rf"GET /api/models/{REPO}/discussions": StandInHub.discussions,
    rf"GET /api/models/{REPO}/xet-write-token/(.+)": StandInHub.xet_token,
    rf"POST /api/models/{REPO}/preupload/(.+)": StandInHub.preupload,
    rf"POST /api/models/{REPO}/commit/(.+)": StandInHub.commit,
    rf"POST /{REPO}\.git/info/lfs/objects/batch": StandInHub.lfs_batch,
    r"PUT /lfs/(\w+)": StandInHub.lfs_put,
    r"POST /v1/xorbs/default/(\w+)": StandInHub.xet_xorb,
    r"POST (?:/v1)?/shards": StandInHub.xet_shard,
    r"(?:GET|HEAD) /cdn/(\w+)/(\w+)": StandInHub.download,
    rf"(?:GET|HEAD) (?:/datasets)?/{REPO}/resolve/([^/]+)/(.+)": StandInHub.resolve,
}


@contextmanager
def stand_in_hub(home):
    """Serves, and aims this process's client at it, by Git LFS. Waits between retries are noted, not slept."""

    def only_to_the_endpoint(request):
        hosts = (constants.ENDPOINT, *hub.other_hosts)
        assert any(str(request.url).startswith(f"{host}/") for host in hosts), f"{request.url} is not the stand-in"

    def client():
        hooks = {"request": [only_to_the_endpoint, _http.hf_request_event_hook]}
        return httpx.Client(event_hooks=hooks, follow_redirects=True, timeout=None, trust_env=False, verify=False)

    hub = StandInHub(home)
    threading.Thread(target=hub.server.serve_forever, args=(0.01,), daemon=True).start()
    with pytest.MonkeyPatch.context() as patch, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))  # held but not listening: it refuses connections, and nothing else can take it
        hub.patch, hub.refusing_url = patch, f"http://127.0.0.1:{deaf.getsockname()[1]}"
        environment = hub.environment()
        for name in os.environ.keys() - environment.keys():
            patch.delenv(name)
        for name, value in environment.items():
            patch.setenv(name, value)
        hub.aim_client(hub.url)
        paths = {"HF_HOME": "", "HF_HUB_CACHE": "hub", "HF_TOKEN_PATH": "token", "HF_STORED_TOKENS_PATH": "tokens"}
        switches = {"HF_HUB_DISABLE_XET": True, "HF_HUB_DISABLE_TELEMETRY": True, "HF_HUB_OFFLINE": False}
        for name, value in ({name: str(home / path) for name, path in paths.items()} | switches).items():
            patch.setattr(constants, name, value)
        clock = SimpleNamespace(**vars(time) | {"sleep": hub.waits.append})
        patch.setattr(_http, "time", clock)
        patch.setattr("tenacity.nap.time", clock)
        patch.setattr("moeq.checkpoint.hub_file._pause", lambda stop, seconds: hub.waits.append(seconds))
        set_client_factory(client)
        try:
            yield hub
        finally:
            set_client_factory(_http.default_client_factory)
            hub.server.shutdown()
            hub.server.server_close()
