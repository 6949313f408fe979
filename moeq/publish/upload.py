"""`moeq upload`: check the checkpoint and the repository, store the files, then commit them."""

import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

from huggingface_hub import get_token
from huggingface_hub.utils import disable_progress_bars

from moeq.checkpoint.accuracy import Accuracy, read_accuracy
from moeq.checkpoint.location import expanded
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.record import RECORD, SMOOTHING, Record, crc32_of, damaged_shards, read_record
from moeq.display.text import size_text
from moeq.errors import MoeqError, RunError
from moeq.json_types import Json
from moeq.pipeline.output_folder import is_unfinished
from moeq.publish.destination import (
    Visibility,
    check_overwrites,
    check_tag,
    choose_visibility,
    recheck_repository,
    stale_files,
)
from moeq.publish.hub_calls import QUOTA_NOTE
from moeq.publish.manifest import UploadManifest, build_manifest
from moeq.publish.own_card import read_own_card
from moeq.publish.refs import Address, create_tag, fetch_refs, parse_upload_address, pull_request_url
from moeq.publish.repository import Repository, check_access, check_card, create_repository
from moeq.publish.source_repo import SourceRepo, fetch_source, recorded_source
from moeq.publish.transfer import Commit, check_arrival, commit_files, store_files
from moeq.verification.declaration.target_check import target_problem

log = logging.getLogger("moeq")

FREE_PRIVATE_BYTES = 100 * 10**9
"""The private storage of a free Hub account."""

FileStamps = list[tuple[int, int, int]]
"""The inode, size and time of last change of each of an upload's files on disk."""


@contextmanager
def _read_errors() -> Iterator[None]:
    """Turn a failure to read a local file into an error that names the file."""
    try:
        yield
    except OSError as error:
        raise MoeqError(f"Cannot read {error.filename}: {error.strerror}.") from None


@_read_errors()
def upload(
    checkpoint: str | Path,
    repo: str,
    *,
    private: bool = False,
    public: bool = False,
    include: Sequence[str] = (),
    revision: str | None = None,
    tag: str | None = None,
    create_pr: bool = False,
    card: str | Path | None = None,
    overwrite: bool = False,
    force: bool = False,
    dry_run: bool = False,
) -> Json:
    """Publish a checkpoint to `repo`. A dry run makes every check that needs no write, and needs no token."""
    if private and public:
        raise MoeqError("--private and --public contradict each other. Give one of them.")
    address = parse_upload_address(repo, revision, tag, create_pr)
    repo, own_card = address.repo, None if card is None else read_own_card(card)
    opened, record = _open_checkpoint(checkpoint)
    accuracy = _check_accuracy(opened, record, force)

    has_token = _has_token(repo, dry_run)
    if has_token:
        refs = fetch_refs(address, record)
        may_write = check_access(repo, exists=refs is not None, create_pr=create_pr)
        source = fetch_source(record, opened.location)
    else:
        refs, may_write = None, True
        source = recorded_source(record)
    existing = refs.head if refs else None
    visibility = choose_visibility(existing, source, record, private=private, public=public)
    if source.access == "private" and not visibility.private:
        source = SourceRepo()  # its name, and its files beyond the model's, are private too

    opened.fetch()
    manifest = build_manifest(opened, record, accuracy, source, address, include, own_card)
    sizes = manifest.sizes()
    stamps = _file_stamps(manifest)
    check_tag(refs.tagged if refs else None, manifest)
    overwritten = check_overwrites(address, refs, manifest, overwrite) if refs else []
    if has_token:
        check_card(manifest.card)
    _warn_of_limits(repo, visibility, source, sum(sizes.values()))

    # A new repository waits for the checksums, so that a damaged checkpoint leaves none, unless the token is in doubt.
    if not may_write and dry_run:
        log.warning("%s does not exist, and only creating it will show whether this token may.", repo)
    elif not may_write:
        create_repository(repo, private=visibility.private, public=public)
    _check_shards(opened, record, sum(sizes[name] for name in manifest.shards))

    commit = None
    if not dry_run:
        if may_write and not existing:
            create_repository(repo, private=visibility.private, public=public)
        recheck = partial(recheck_repository, address, manifest, visibility.private, overwrite)
        head = recheck()
        if head.private and not visibility.private:
            visibility = Visibility(True, "that is its owner's default")
        commit = _send(address, head.ref, manifest, stamps, recheck)
        check_arrival(repo, commit.hash, sizes)
        if tag:
            create_tag(repo, tag, commit.hash)
            check_tag(head.at(tag), manifest)  # someone else may have made it meanwhile
    return {
        "repo": repo,
        "url": address.url,
        "revision": address.branch,
        "tag": tag,
        "create_pr": create_pr,
        "pull_request": pull_request_url(repo, commit.ref) if commit else None,
        "private": visibility.private,
        "visibility_reason": visibility.reason,
        "commit": commit.hash if commit else None,
        "files": list(sizes),
        "bytes": sum(sizes.values()),
        "held_back": manifest.held_back,
        "deleted": stale_files(existing, manifest) if existing else [],
        "overwritten": overwritten,
        "dry_run": dry_run,
        "card": manifest.card,
    }


def _open_checkpoint(checkpoint: str | Path) -> tuple[Checkpoint, Record]:
    if is_unfinished(expanded(checkpoint).resolve()):
        raise MoeqError(f"{checkpoint} is an unfinished run. Run its quantize or convert command again to finish it.")
    opened = Checkpoint.open(checkpoint, weights=False)
    if (record := read_record(opened.folder)) is None:
        raise MoeqError(
            f"{checkpoint} has no {RECORD}, so it is incomplete or moeq did not write it, and it cannot be checked. "
            "Give the output of `moeq quantize` or `moeq convert`."
        )
    if problem := target_problem(opened):
        raise MoeqError(f"{checkpoint} cannot be uploaded. {problem}")
    return opened, record


def _check_accuracy(checkpoint: Checkpoint, record: Record, force: bool) -> Accuracy:
    """Return what `verify` found of these bytes. Refuse a failure unless `force`."""
    accuracy = read_accuracy(checkpoint.folder, record)
    if accuracy.failures and not force:
        raise MoeqError(
            f"{checkpoint.location.model} failed {accuracy.failures[0]}, and has not passed it since. "
            "Upload one that passes, or add --force: the card will then say that it failed."
        )
    return accuracy


def _has_token(repo: str, dry_run: bool) -> bool:
    """Return whether there is a token. Only a dry run can go on without one, and it then asks the Hub nothing."""
    if token := get_token():
        if not (token.isascii() and token.isprintable()):
            raise MoeqError("The Hub token holds characters that no token has. Run `hf auth login`, or set HF_TOKEN.")
        return True
    if not dry_run:
        raise MoeqError(f"Writing to {repo} needs a token. Run `hf auth login`, or set HF_TOKEN.")
    log.warning("There is no Hub token, so the repository and the source were not checked. Run `hf auth login`.")
    return False


def _warn_of_limits(repo: str, visibility: Visibility, source: SourceRepo, size: int) -> None:
    if visibility.private and size > FREE_PRIVATE_BYTES:
        log.warning("%s is private and will hold %s. %s", repo, size_text(size), QUOTA_NOTE)
    if not visibility.private and source.access == "gated":
        log.warning("The card keeps the source's gate, but it binds only once the settings of %s turn it on.", repo)


def _check_shards(checkpoint: Checkpoint, record: Record, size: int) -> None:
    log.info("Checking the checksums of %s of shards.", size_text(size))
    damage = damaged_shards(checkpoint.folder, record, checkpoint.shards)
    if record.smoothing and crc32_of(checkpoint.folder / SMOOTHING) != (record.files or {}).get(SMOOTHING):
        damage.append(f"{SMOOTHING} has changed since it was written.")
    if damage:
        raise MoeqError(f"{checkpoint.location.model} is damaged. {' '.join(damage[:3])} Copy it or quantize it again.")


def _send(
    address: Address, ref: str, manifest: UploadManifest, stamps: FileStamps, recheck: Callable[[], Repository]
) -> Commit:
    """Store and commit the files, unless one has changed since `stamps` were taken. Return the last commit."""
    shows_progress = log.isEnabledFor(logging.INFO) and sys.stderr.isatty()
    with nullcontext() if shows_progress else disable_progress_bars():
        stored = store_files(address, ref, manifest.paths)
        if _file_stamps(manifest) != stamps:
            raise RunError("The checkpoint changed during the upload, so nothing was committed. Run it again.")
        return commit_files(address, manifest, stored, recheck)


def _file_stamps(manifest: UploadManifest) -> FileStamps:
    statuses = [path.stat() for path in manifest.paths.values()]
    return [(status.st_ino, status.st_size, status.st_mtime_ns) for status in statuses]
