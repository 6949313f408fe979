"""The transfer of an upload: first the bytes, which changes nothing that a reader sees, and then the commit."""

import hashlib
import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from moeq.checkpoint.index import INDEX
from moeq.checkpoint.reader import CONFIG
from moeq.checkpoint.record import RECORD
from moeq.errors import RunError
from moeq.publish.destination import stale_files
from moeq.publish.hub_calls import hub_call, retried
from moeq.publish.manifest import UploadManifest
from moeq.publish.refs import Address, commit_title
from moeq.publish.repository import MAIN, Repository, repo_files

log = logging.getLogger("moeq")

BATCH_BYTES = 20 * 10**9
"""The bytes in one batch of files, and so the most that an interruption loses. Xet remembers only whole batches."""
FILES_PER_COMMIT = 100
"""The most files that one commit adds. The Hub advises this limit, since it gives a commit only 60 s."""


class PlannedCommit(NamedTuple):
    """The paths that one commit adds or replaces, and those that it deletes."""

    added: list[str]
    deleted: list[str]


class Commit(NamedTuple):
    """A commit's hash, and the branch or pull request that it is on."""

    hash: str
    ref: str


def store_files(address: Address, ref: str, paths: Mapping[str, Path]) -> dict[str, CommitOperationAdd]:
    """Send the large files that the Hub lacks, and return an operation that commits each of `paths` on `ref`."""
    repo, create_pr = address.repo, _opens_pull_request(address, ref)
    stored: dict[str, CommitOperationAdd] = {}
    for batch in _batches(paths):
        log.info(
            "Sending the checkpoint's files %d to %d of %d.", len(stored) + 1, len(stored) + len(batch), len(paths)
        )
        with hub_call(f"send {batch[0]} to {repo}", transferring=True):
            additions = {name: CommitOperationAdd(name, paths[name]) for name in batch}
            HfApi().preupload_lfs_files(repo, additions.values(), revision=ref, create_pr=create_pr, free_memory=False)
        stored |= additions
    return stored


def _opens_pull_request(address: Address, ref: str) -> bool:
    """Return whether a commit on `ref` is to open the upload's pull request, which is so until that exists."""
    return address.create_pr and ref == address.branch


def _batches(paths: Mapping[str, Path]) -> Iterator[list[str]]:
    batch, size = [], 0
    for name, path in paths.items():
        batch.append(name)
        size += path.stat().st_size
        if size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def commit_files(
    address: Address,
    manifest: UploadManifest,
    stored: Mapping[str, CommitOperationAdd],
    recheck: Callable[[], Repository],
) -> Commit:
    """Make the branch or the pull request hold the upload, and return the last commit.

    Each attempt starts from what `recheck` finds and has checked, since a commit whose answer was lost may have been
    applied. The Hub refuses a commit if someone else has made one since.
    """
    shard_sha256 = {name: stored[name].upload_info.sha256.hex() for name in manifest.shards}
    record = manifest.record_bytes(shard_sha256)
    contents = {RECORD: record, **manifest.files}
    sha256 = {RECORD: hashlib.sha256(record).hexdigest(), **manifest.sha256, **shard_sha256}
    repo, title = address.repo, commit_title(address, manifest.record)

    @retried
    def attempt() -> Commit:
        repository = recheck()
        changed = [name for name, digest in sha256.items() if repository.sha256(name) != digest]
        head = Commit(repository.commit, repository.ref)
        if head.ref == MAIN != address.branch:  # made this late, it hardly ever serves main's model under its name
            HfApi().create_branch(repo, branch=address.branch, revision=head.hash, exist_ok=True)
            head = Commit(head.hash, address.branch)
        for added, deleted in plan_commits(changed, stale_files(repository, manifest), sha256, repository.files):
            additions = [stored.get(name) or CommitOperationAdd(name, contents[name]) for name in added]
            deletions = [CommitOperationDelete(name, is_folder=False) for name in deleted]
            made = HfApi().create_commit(
                repo,
                [*additions, *deletions],
                commit_message=title,
                revision=head.ref,
                parent_commit=head.hash,
                create_pr=_opens_pull_request(address, head.ref),
            )
            head = Commit(made.oid, made.pr_revision or head.ref)
        return head

    with hub_call(f"commit to {repo}", transferring=True):
        return attempt()


def plan_commits(
    changed: list[str], stale: list[str], sent: Collection[str], present: Collection[str]
) -> list[PlannedCommit]:
    """Return the files that each commit adds and deletes. No commit leaves a mixture, or a part, that loads.

    Where one commit cannot hold all, the first adds the record and removes the config and all of the earlier model
    that is to go. The last brings the config back.
    """
    if not changed and not stale:
        return []
    if len(changed) <= FILES_PER_COMMIT:
        return [PlannedCommit(changed, stale)]
    last = [name for name in (INDEX, CONFIG) if name in sent]
    others = [name for name in changed if name not in (RECORD, *last)]
    if RECORD in changed:
        others.insert(0, RECORD)
    first, *middle = (others[start : start + FILES_PER_COMMIT] for start in range(0, len(others), FILES_PER_COMMIT))
    replaced_later = [name for name in (*others[len(first) :], *last) if name in present]
    return [
        PlannedCommit(first, stale + replaced_later),
        *(PlannedCommit(names, []) for names in middle),
        PlannedCommit(last, []),
    ]


def check_arrival(repo: str, commit: str, sizes: Mapping[str, int]) -> None:
    """Raise if a commit lacks one of the upload's files. The Hub silently drops any that .gitignore names."""
    with hub_call(f"list {repo}", transferring=True):
        present = {name: file.size for name, file in repo_files(repo, commit).items()}
    if missing := [name for name, size in sizes.items() if present.get(name) != size]:
        raise RunError(
            f"{repo} did not take {', '.join(missing[:3])}, so it is incomplete. "
            "Check that its .gitignore does not name them, then run the same command again."
        )
