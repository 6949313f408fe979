"""Where in a repository an upload goes: its branch, the pull request that proposes it, and its tag."""

import hashlib
import json
import re
from dataclasses import dataclass
from urllib.parse import quote

from huggingface_hub import HfApi

from moeq.checkpoint.hub import parse_address
from moeq.checkpoint.record import Record
from moeq.errors import MoeqError
from moeq.publish.hub_calls import hub_call, retried
from moeq.publish.repository import MAIN, Repository, fetch_repository

REF_NAME = re.compile(r"\w[\w+.-]*(/\w[\w+.-]*)*")
NO_REF_NAME = re.compile(r"^refs/|^HEAD$|^[0-9a-f]{40}$|\.\.|\.$|\.lock(/|$)")
"""Matches a name that git refuses for a branch or a tag, or that it would read as something else."""


@dataclass(frozen=True)
class Address:
    """The repository and the branch that an upload goes to, or that its pull request is against."""

    repo: str
    branch: str = MAIN
    tag: str | None = None
    create_pr: bool = False

    @property
    def url(self) -> str:
        """The web address of the branch."""
        page = "" if self.branch == MAIN else f"/tree/{quote(self.branch, safe='')}"
        return f"{HfApi().endpoint}/{self.repo}{page}"


@dataclass(frozen=True)
class Refs:
    """What a repository holds at each ref that bears on an upload."""

    main: Repository
    head: Repository
    """What the commit builds on: the upload's open pull request, or else its branch, or main until that is made."""
    tagged: Repository | None = None
    """What the upload's tag names, if it exists."""


def parse_upload_address(typed: str, revision: str | None, tag: str | None, create_pr: bool) -> Address:
    """Return the address that a repository's id or web address and the flags give, or refuse them."""
    repo, in_address = parse_address(str(typed)) or ("", None)
    if "/" not in repo:
        raise MoeqError("The repository must be a valid Hub id of the form owner/name, such as my-team/my-model-fp8.")
    if revision is None:
        revision = in_address or MAIN
    elif in_address not in (None, revision):
        raise MoeqError(f"The address names the branch {in_address!r:.60}, and --revision another. Give one of them.")
    for flag, name in (("--revision", revision), ("--tag", tag)):
        if name is not None and (not REF_NAME.fullmatch(name) or NO_REF_NAME.search(name)):
            raise MoeqError(f"{flag} is {name!r:.60}, but must be a plain name, such as v1.2 or release/fp8.")
    if tag and create_pr:
        raise MoeqError("--tag with --create-pr would tag a commit that nobody has accepted. Tag it after the merge.")
    if tag in (revision, MAIN):
        raise MoeqError(f"{tag} would be both a branch and a tag. Give --tag another name.")
    return Address(repo, revision, tag, create_pr)


def commit_title(address: Address, record: Record) -> str:
    """Return the title of an upload's commits. That of a pull request is unique, so that a rerun finds it again."""
    title = f"Upload {record.scheme} experts, written by moeq {record.moeq_version}"
    if not address.create_pr:
        return title
    digest = hashlib.sha256(json.dumps([address.branch, record.shards], sort_keys=True).encode()).hexdigest()
    return f"{title} ({digest[:12]})"


def fetch_refs(address: Address, record: Record) -> Refs | None:
    """Return the repository as it is now, or None if it does not exist. Refuse a name of the wrong kind of ref."""
    main = fetch_repository(address.repo)
    branches, tags = _ref_names(address.repo) if main and address != Address(address.repo) else ({MAIN}, set())
    if address.branch in tags:
        raise MoeqError(f"{address.branch} is a tag of {address.repo}, and an upload goes to a branch. Choose another.")
    if address.tag in branches:
        raise MoeqError(f"{address.tag} is a branch of {address.repo}. Give --tag another name.")
    if address.create_pr and address.branch not in branches:
        raise MoeqError(f"{address.repo} has no branch {address.branch} to open a pull request against. Make it first.")
    if main is None:
        return None
    head = address.branch if address.branch in branches else MAIN
    if address.create_pr:
        head = _open_pull_request(address.repo, commit_title(address, record)) or head
    return Refs(
        main,
        head=main if head == MAIN else main.at(head),
        tagged=main.at(address.tag) if address.tag and address.tag in tags else None,
    )


def pull_request_url(repo: str, ref: str) -> str | None:
    """Return the web address of the pull request whose ref this is, or None for a branch."""
    number = ref.removeprefix("refs/pr/")
    return None if number == ref else f"{HfApi().endpoint}/{repo}/discussions/{number}"


def create_tag(repo: str, tag: str, commit: str) -> None:
    """Tag a commit, unless the tag exists."""
    with hub_call(f"tag {repo} as {tag}", transferring=True):
        retried(HfApi().create_tag)(repo, tag=tag, revision=commit, exist_ok=True)


def _ref_names(repo: str) -> tuple[set[str], set[str]]:
    """Return the names of a repository's branches, and those of its tags."""
    with hub_call(f"list the branches of {repo}"):
        refs = retried(HfApi().list_repo_refs)(repo)
    return {branch.name for branch in refs.branches}, {tag.name for tag in refs.tags}


def _open_pull_request(repo: str, title: str) -> str | None:
    """Return the ref of this user's open pull request with a title, if there is one."""

    @retried
    def find() -> str | None:
        own = HfApi().get_repo_discussions(
            repo, author=HfApi().whoami()["name"], discussion_type="pull_request", discussion_status="open"
        )
        return next((request.git_reference for request in own if request.title == title), None)

    with hub_call(f"list the pull requests of {repo}"):
        return find()
