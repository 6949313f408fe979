"""The stand-in Hub's answers to uploads, by Git LFS and by Xet."""

import base64
import json
import re
import struct
import time
from fnmatch import fnmatch
from urllib.parse import unquote

import yaml

from tests.support.stand_in_http import Refusal, is_large, oid, sha256

XET_TOKEN = "stand-in-xet-token"
ATTRIBUTES = b"*.safetensors filter=lfs diff=lfs merge=lfs -text\n"


class UploadRoutes:
    """The part of `StandInHub` that makes and changes repositories."""

    def create(self, request):
        body = json.loads(request.body)
        repo_id = f"{body['organization']}/{body['name']}"
        if not self._may_write(request, repo_id):
            raise Refusal(
                403, f"You don't have the rights to create a model under the namespace {body['organization']}"
            )
        answer = {"url": f"{self.url}/{repo_id}"}
        if repo_id in self.repos:
            return 409, answer | {"error": "You already created this model repo"}, {}
        self.put(repo_id, {".gitattributes": ATTRIBUTES}, private=body.get("visibility") == "private")
        return answer

    def validate(self, request):
        metadata = yaml.safe_load(json.loads(request.body)["content"].removeprefix("---\n").split("\n---\n")[0])
        if not re.fullmatch(r"[a-z0-9.-]+", str(metadata.get("license", "other"))):
            return 400, {"errors": [{"message": '"license" must be one of [apache-2.0, mit, other]'}]}, {}
        return {}

    def preupload(self, request, repo_id, revision):
        files = self._writable(request, repo_id, revision).at(revision)[1]
        ignored, answers = files.get(".gitignore", b"").decode().split(), []
        for path in (file["path"] for file in json.loads(request.body)["files"]):
            answer = {"path": path, "uploadMode": "lfs" if is_large(path) else "regular"}
            answer["shouldIgnore"] = any(fnmatch(path, pattern) for pattern in ignored)
            answers.append(answer | ({"oid": oid(path, files[path])} if path in files else {}))
        return {"files": answers}

    def lfs_batch(self, request, repo_id):
        ref = json.loads(request.body).get("ref")  # the client names none for a pull request that it is yet to open
        self._writable(request, repo_id, unquote(ref["name"]) if ref else "main", proposing=not ref)
        objects = json.loads(request.body)["objects"]
        for one in objects:
            if one["oid"] not in self.objects:
                one["actions"] = {"upload": {"href": f"{self.url}/lfs/{one['oid']}?signature=stand-in-signature"}}
        return {"transfer": "basic", "objects": objects}

    def lfs_put(self, request, digest):
        if sha256(request.body) != digest:
            raise Refusal(400, "The bytes do not have this hash")
        self.objects[digest] = request.body
        return {}

    def xet_token(self, request, repo_id, revision):
        self._writable(request, repo_id, "main" if revision == "None" else revision)
        expiry = int(time.time()) + 3600
        headers = {"X-Xet-Cas-Url": self.url, "X-Xet-Access-Token": XET_TOKEN, "X-Xet-Token-Expiration": str(expiry)}
        return 200, {"casUrl": self.url, "accessToken": XET_TOKEN, "exp": expiry}, headers

    def xet_xorb(self, request, name):
        """A xorb is a run of chunks, each after 8 bytes: version, stored length (3), compression, length (3)."""
        body, chunks, at = request.body, [], 0
        while at < len(body) and body[at] == 0:
            length = int.from_bytes(body[at + 1 : at + 4], "little")
            if body[at + 4]:
                raise Refusal(400, "The stand-in takes only uncompressed chunks")
            chunks.append(body[at + 8 : at + 8 + length])
            at += 8 + length
        self.xorbs[name] = chunks
        return {"was_inserted": True}

    def xet_shard(self, request):
        """A Xet shard says, in 48-byte entries, which chunks of which xorbs make each file."""
        entries = (request.body[at : at + 48] for at in range(48, len(request.body), 48))
        while (head := next(entries))[:32] != b"\xff" * 32:
            flags, count = struct.unpack_from("<2I", head, 32)
            data = b""
            for _ in range(count):
                *words, _, _, first, end = struct.unpack("<4Q4I", next(entries))
                data += b"".join(self.xorbs["".join(f"{word:016x}" for word in words)][first:end])
            for _ in range(count * (flags >> 31) + (flags >> 30 & 1)):  # range proofs, then the file's SHA-256
                next(entries)
            self.objects[sha256(data)] = data
        return {"result": 1}

    def commit(self, request, repo_id, revision):
        repo, proposes = self._writable(request, repo_id, revision), "create_pr" in request.query
        header, *lines = map(json.loads, request.body.splitlines())
        parent = header["value"].get("parentCommit", repo.refs[revision])
        if parent != repo.refs[revision] and not proposes:
            raise Refusal(412, "A commit has happened since. Please refresh and try again.")
        files = dict(repo.at(parent)[1])
        for line in lines:
            key, value = line["key"], line["value"]
            if key == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif key == "lfsFile":
                if value["oid"] not in self.objects:
                    raise Refusal(400, "Your push was rejected because an LFS pointer pointed to no file")
                files[value["path"]] = self.objects[value["oid"]]
            elif files.pop(value["path"], None) is None:
                raise Refusal(404, "A file with this name doesn't exist", "EntryNotFound")
        answer = {}
        if proposes:
            repo.pull_requests.append(
                {"title": header["value"]["summary"], "author": "me", "status": "open", "base": revision}
            )
            revision = f"refs/pr/{len(repo.pull_requests)}"
            answer["pullRequestUrl"] = f"{self.url}/{repo_id}/discussions/{len(repo.pull_requests)}"
        commit = repo.commit(files, revision)
        return answer | {"commitUrl": f"{self.url}/{repo_id}/commit/{commit}", "commitOid": commit}
