"""What a Hub repository holds, who can see it, and whether the token may write to it."""

import hashlib
import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import HfApi, RepoFile, get_session
from huggingface_hub.errors import RepositoryNotFoundError
from huggingface_hub.utils import disable_progress_bars, hf_raise_for_status

from moeq.checkpoint.hub import FIRST_CONTACT_SECONDS
from moeq.checkpoint.record import RECORD
from moeq.json_types import Json
from moeq.publish.hub_calls import hub_call, optional_check, retried

MAIN = "main"


@dataclass(frozen=True)
class Repository:
    """The Hub repository that an upload goes to, as it is at one commit."""

    id: str
    ref: str
    """The branch, tag or pull request whose latest commit this is."""
    commit: str
    private: bool
    files: dict[str, RepoFile]
    _digests: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def __str__(self) -> str:
        return self.id if self.ref == MAIN else f"{self.id}@{self.ref}"

    def at(self, ref: str) -> "Repository":
        """Return the repository at another of its refs."""
        with hub_call(f"read {ref} of {self.id}"):
            commit = str(retried(HfApi().model_info)(self.id, revision=ref).sha)
            return Repository(self.id, ref, commit, self.private, repo_files(self.id, commit))

    def read(self, name: str) -> bytes:
        """Download a small file, leaving nothing in the user's cache."""
        with hub_call(f"read {name} of {self.id}"), TemporaryDirectory() as cache, disable_progress_bars():
            return Path(HfApi().hf_hub_download(self.id, name, revision=self.commit, cache_dir=cache)).read_bytes()

    def sha256(self, name: str) -> str | None:
        """Return a file's SHA-256, or None if there is no such file. The Hub lists it only for large files."""
        if name not in self.files:
            return None
        if name not in self._digests:
            large = self.files[name].lfs
            self._digests[name] = large.sha256 if large else hashlib.sha256(self.read(name)).hexdigest()
        return self._digests[name]

    @cached_property
    def record(self) -> Json:
        """The repository's moeq.json, which is empty if it is absent or is no JSON object."""
        try:
            record = json.loads(self.read(RECORD)) if RECORD in self.files else {}
        except (ValueError, RecursionError):
            return {}
        return record if isinstance(record, dict) else {}

    @cached_property
    def uploaded(self) -> dict[str, str | None]:
        """The SHA-256 of each file as moeq last uploaded it."""
        digests = self.record.get("sha256")
        if not isinstance(digests, dict):
            return {}
        return digests | {RECORD: self.sha256(RECORD)}


def fetch_repository(repo: str) -> Repository | None:
    """Return the repository at the latest commit of main, or None if it does not exist."""
    with hub_call(f"read {repo}"):
        try:
            info = retried(HfApi().model_info)(repo, timeout=FIRST_CONTACT_SECONDS)
        except RepositoryNotFoundError:
            return None
        return Repository(repo, MAIN, str(info.sha), bool(info.private), repo_files(repo, info.sha))


def repo_files(repo: str, revision: str | None) -> dict[str, RepoFile]:
    """Return each file of a model repository by its path."""
    entries = HfApi().list_repo_tree(repo, recursive=True, revision=revision)
    return {entry.path: entry for entry in entries if isinstance(entry, RepoFile)}


def check_access(repo: str, exists: bool, create_pr: bool) -> bool:
    """Refuse a token that may not write to `repo`, and return whether it is certain that it may.

    A pull request takes no rights over the repository. For a new one, only trying tells but for its owner's tokens.
    """
    account: Json = {}
    with hub_call(f"sign in to write {repo}"), optional_check():
        account = retried(HfApi().whoami)()
    role = account.get("auth", {}).get("accessToken", {}).get("role")
    if not exists:
        owners = [account, *(org for org in account.get("orgs", []) if org.get("roleInOrg") != "read")]
        return role == "write" and repo.partition("/")[0].lower() in (owner.get("name", "").lower() for owner in owners)
    if role == "read" or not create_pr:
        with hub_call(f"write to {repo}"), optional_check():
            retried(HfApi().auth_check)(repo, write=True)
    return True


def check_card(card: str) -> None:
    """Refuse a card that the Hub rejects. The commit checks it too, but only once every shard has been sent.

    `ModelCard.validate` would do, but huggingface_hub 1.33 sends that to huggingface.co whatever HF_ENDPOINT says.
    """

    @retried
    def validate() -> None:
        url = f"{HfApi().endpoint}/api/validate-yaml"
        response = get_session().post(
            url, json={"repoType": "model", "content": card}, headers={"Accept": "text/plain"}
        )
        if response.status_code == 400:
            raise ValueError(response.text)
        hf_raise_for_status(response)

    with hub_call("use the metadata of README.md"), optional_check():
        validate()


def create_repository(repo: str, *, private: bool, public: bool) -> None:
    """Create the repository if it is absent. If it need be neither private nor public, the owner's default holds."""
    is_chosen = private or public
    with hub_call(f"create {repo}"):
        retried(HfApi().create_repo)(repo, private=private if is_chosen else None, exist_ok=True)
