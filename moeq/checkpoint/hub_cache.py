"""What the local Hub cache holds of a model, found without asking the Hub."""

import re
from pathlib import Path

SNAPSHOT = re.compile(r"(?:.*/)?models--(\w[\w.-]*?)--(\w[\w.-]*)/snapshots/([0-9a-f]{40})/?", re.ASCII | re.DOTALL)
"""The pattern of a model's folder in the Hub cache. Its groups are the owner, the name and the commit."""


def cached_snapshot(hub_id: str, revision: str | None) -> Path | None:
    """Return a revision's folder in the Hub cache, whole or not, or None if not even its config.json is there."""
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(hub_id, revision=revision, allow_patterns="config.json", local_files_only=True))
    except errors.LocalEntryNotFoundError:
        return None


def cached_listing(hub_id: str, commit: str) -> dict[str, int]:
    """Return the size of each file of a commit, downloaded or not, or nothing if the cache has no list of them."""
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        return {file.path: file.size for file in get_cached_repo_tree(hub_id, revision=commit)}
    except errors.CachedRepoTreeNotFoundError:
        return {}


def has_blob(snapshot: Path, etag: str) -> bool:
    """Return whether the cache holds a file with this digest, for any commit of the snapshot's repository."""
    return etag.isalnum() and (snapshot.parents[1] / "blobs" / etag).is_file()


def cached_origin(path: str) -> tuple[str, str] | None:
    """Return the Hub id and the commit of a folder in the Hub cache, or None for any other path."""
    match = SNAPSHOT.fullmatch(path)
    return (f"{match[1]}/{match[2]}", match[3]) if match else None
