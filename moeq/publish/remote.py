"""The repository that an upload goes to. Every request here is retried, and fails as a MoeqError."""

import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import TypeVar

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors, get_token
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status, httpx

from moeq.checkpoint.documents import Json
from moeq.checkpoint.hub import FIRST_CONTACT_SECONDS, TIMEOUT_SECONDS, explain, retrying, status_of
from moeq.checkpoint.shards import INDEX
from moeq.errors import MoeqError, RunError

T = TypeVar("T")

SHARD = re.compile(r"model(?:(?:\.safetensors)?-\d+-of-\d+)?\.safetensors", re.ASCII)
ADVICE = {
    401: "Run `hf auth login`, or set HF_TOKEN, with a token that may write to it.",
    403: "Use a token that may write to it, or choose another repository.",
}


class Remote:
    def __init__(self, repo: str) -> None:
        self.repo, self.token = repo, get_token()
        self._api = HfApi(token=self.token)
        self.url = f"{self._api.endpoint}/{repo}"
        self.exists = self.private = False
        self._reached = self._sending = False

    def _ask(self, doing: str, request: Callable[[], T]) -> T:
        def attempt() -> T:
            session = get_session()  # shared with the caller's program, and with no time limit of its own
            usual, session.timeout = session.timeout, TIMEOUT_SECONDS if self._reached else FIRST_CONTACT_SECONDS
            try:
                return request()
            finally:
                session.timeout = usual

        try:
            result = retrying(attempt, self._reached)
        except (OSError, RuntimeError, ValueError, httpx.HTTPError, httpx.InvalidURL) as error:
            advice = ADVICE.get(status_of(error) or 0, "")
            if self._sending:
                advice += " Run the same command again: shards that arrived are not sent twice."
            kind = RunError if self._sending else MoeqError
            raise kind(f"Cannot {doing} {self.repo}: {explain(error)}. {advice.strip()}".strip()) from None
        self._reached = True
        return result

    def account(self) -> Json:
        """Whose token this is. Empty where the server, a mirror say, does not tell."""
        return self._ask("sign in to write", lambda: self._request("GET", "whoami-v2"))

    def check_card(self, card: str) -> None:
        """The commit checks it too, but only once every shard has been sent."""
        body = {"content": card, "repoType": "model"}
        self._ask("use the metadata of README.md in", lambda: self._request("POST", "validate-yaml", body))

    def _request(self, method: str, route: str, body: Json | None = None) -> Json:
        """The client's own calls for these routes lose the server's status or its message."""
        headers = build_hf_headers(token=self.token)
        response = get_session().request(method, f"{self._api.endpoint}/api/{route}", json=body, headers=headers)
        if response.status_code == 404:
            return {}
        hf_raise_for_status(response)
        return response.json()

    def look(self) -> None:
        """Sets `exists` and `private`, and refuses a repository that the token may not write to."""

        def request() -> None:
            try:
                info = self._api.model_info(self.repo, timeout=TIMEOUT_SECONDS)
            except errors.RepositoryNotFoundError:
                return
            self.exists, self.private = True, bool(info.private)
            try:
                self._api.auth_check(self.repo, write=True)
            except errors.HfHubHTTPError as error:
                if status_of(error) != 404:  # a server without this route still refuses before the first shard
                    raise

        self._ask("write to", request)

    def create(self, private: bool) -> None:
        """Without `private`, the owner's default visibility holds."""
        self._ask("create", lambda: self._api.create_repo(self.repo, private=private or None, exist_ok=True))
        self.look()

    def files(self) -> dict[str, int]:
        return self._ask("list", self._list)

    def _list(self) -> dict[str, int]:
        entries = self._api.list_repo_tree(self.repo, recursive=True)
        return {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}

    def store(self, shards: Mapping[str, Path]) -> list[CommitOperationAdd]:
        """Sends the bytes that the Hub lacks. The repository does not change until `commit`."""
        self._sending = True
        additions = [CommitOperationAdd(name, path) for name, path in shards.items()]

        def request() -> None:
            try:
                self._api.preupload_lfs_files(self.repo, additions, free_memory=False)
            except (OSError, RuntimeError) as error:
                if status_of(error) in ADVICE and not isinstance(error, errors.HfHubHTTPError):
                    # hf_xet drops the server's message, so the Hub is asked for its permission again, by us.
                    self._request("GET", f"models/{self.repo}/xet-write-token/main")
                raise

        self._ask(f"send {next(iter(shards))} to", request)
        return additions

    def commit(self, stored: list[CommitOperationAdd], small_files: Mapping[str, Path | bytes], message: str) -> str:
        """One commit, so that no reader ever finds shards of two checkpoints. Returns its hash."""

        def request() -> str:
            # A commit whose answer was lost may have been applied, so each attempt looks for stale files anew.
            additions = stored + [CommitOperationAdd(name, file) for name, file in small_files.items()]
            stale = stale_files(self._list(), {addition.path_in_repo for addition in additions})
            deletions = [CommitOperationDelete(name, is_folder=False) for name in stale]
            return self._api.create_commit(self.repo, [*additions, *deletions], commit_message=message).oid

        return self._ask("commit to", request)


def stale_files(present: Collection[str], sent: Collection[str]) -> list[str]:
    """An earlier checkpoint's shards and index, which engines would load in place of the new ones, or beside them."""
    return sorted(name for name in present if name not in sent and (name == INDEX or SHARD.fullmatch(name)))


def doubts_creation(account: Json, repo: str) -> bool:
    """Whether anything in a token's description speaks against its creating `repo`. Only trying can settle it."""
    owner = repo.partition("/")[0].lower()
    token = (account.get("auth") or {}).get("accessToken") or {}
    if token.get("role") == "fineGrained":
        scopes = (token.get("fineGrained") or {}).get("scoped") or []
        writable = [scope.get("entity") or {} for scope in scopes if "repo.write" in scope.get("permissions", ())]
    else:
        writable = [account, *(org for org in account.get("orgs") or [] if org.get("roleInOrg") != "read")]
    return token.get("role") == "read" or owner not in (str(one.get("name")).lower() for one in writable)
