"""`moeq upload`: check the checkpoint and the access, store the shards, then commit everything at once."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import disable_progress_bars, validate_repo_id

from moeq.checkpoint.documents import Json
from moeq.checkpoint.location import HUB_ID, expanded
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.record import RECORD, Record, damaged_shards, read_record
from moeq.errors import MoeqError, RunError
from moeq.formats.dialects.table import SIDE_FILES
from moeq.progress import size_text
from moeq.publish.parcel import Parcel, make_parcel
from moeq.publish.remote import Remote, doubts_creation, stale_files

log = logging.getLogger("moeq")

WORK_SUFFIX = ".moeq-partial"
# Xet remembers what it sent only when a whole batch has arrived, so an interruption loses at most this much.
BATCH_BYTES = 20 * 10**9


def upload(
    checkpoint: str | Path,
    repo: str,
    private: bool = False,
    dry_run: bool = False,
    *,
    public: bool = False,
    include: Sequence[str] = (),
    overwrite: bool = False,
    force: bool = False,
) -> Json:
    """A dry run makes every check that needs no write, and without a token it asks the Hub nothing."""
    repo = _repo_id(repo)
    opened, record = _open(checkpoint)
    with _read_errors():
        parcel, remote = make_parcel(opened, record, repo), Remote(repo)
        present = _check_access(remote, parcel, private, dry_run)
        opened.fetch()
        sizes, before = parcel.sizes, _fingerprint(parcel)
        log.info(f"Checking the checksums of {size_text(sum(sizes[name] for name in parcel.shards))} of shards.")
        if damage := damaged_shards(opened.folder, record, opened.shards):
            raise MoeqError(f"{checkpoint} is damaged. {' '.join(damage[:3])} Copy it or quantize it again.")

        commit = None
        if not dry_run:
            if not remote.exists:
                remote.create(private)
                _check_visibility(remote, private)
            with nullcontext() if log.isEnabledFor(logging.INFO) and sys.stderr.isatty() else disable_progress_bars():
                stored = [addition for batch in _batches(parcel) for addition in remote.store(batch)]
                if _fingerprint(parcel) != before:
                    raise RunError(f"{checkpoint} changed during the upload, so nothing was committed. Run it again.")
                commit = remote.commit(stored, parcel.small_files, parcel.message)
            _check_arrival(remote, sizes)
    return {
        "repo": repo,
        "url": remote.url,
        "private": private or remote.private,
        "commit": commit,
        "files": list(sizes),
        "bytes": sum(sizes.values()),
        "deleted": stale_files(present, sizes),
        "dry_run": dry_run,
        "card": parcel.card,
    }


def _repo_id(typed: str) -> str:
    if not (match := HUB_ID.fullmatch(str(typed).strip())):
        raise MoeqError("The repository must be a Hub id of the form owner/name, such as my-team/my-model-fp8.")
    try:
        validate_repo_id(match[1])
    except HFValidationError as error:
        raise MoeqError(f"The Hub allows no repository of that name. {error}") from None
    return match[1]


def _open(checkpoint: str | Path) -> tuple[Checkpoint, Record]:
    path = expanded(checkpoint).resolve()
    begun = not (path / RECORD).exists() and Path(f"{path}{WORK_SUFFIX}").is_dir()
    if begun or any(part.endswith(WORK_SUFFIX) for part in path.parts[-2:]):
        raise MoeqError(f"{checkpoint} is an unfinished run. Run its quantize or convert command again to finish it.")
    opened = Checkpoint.open(checkpoint, weights=False)
    if (record := read_record(opened.folder)) is None:
        raise MoeqError(
            f"{checkpoint} has no {RECORD}, so it is incomplete or moeq did not write it, and it cannot be checked. "
            "Give the output of `moeq quantize` or `moeq convert`."
        )
    return opened, record


@contextmanager
def _read_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MoeqError(f"Cannot read {error.filename}: {error.strerror}.") from None


def _check_access(remote: Remote, parcel: Parcel, private: bool, dry_run: bool) -> dict[str, int]:
    """Returns the files that the repository holds.

    A new repository waits for the checksums, so that a damaged checkpoint leaves none behind, unless the token
    may not be allowed to create it: that must come out first.
    """
    if remote.token is None:
        if not dry_run:
            raise MoeqError(f"Writing to {remote.repo} needs a token. Run `hf auth login`, or set HF_TOKEN.")
        log.warning("There is no Hub token, so access and stale files were not checked. Run `hf auth login`.")
        return {}
    account = remote.account()
    remote.look()
    remote.check_card(parcel.card)
    if not remote.exists and account and doubts_creation(account, remote.repo):
        if dry_run:
            log.warning("%s does not exist, and this token does not appear to be allowed to create it.", remote.repo)
        else:
            remote.create(private)
    if not remote.exists:
        return {}
    _check_visibility(remote, private)
    present = remote.files()
    if left := [name for name in SIDE_FILES if name in present and name not in parcel.small_files]:
        raise MoeqError(
            f"{remote.repo} holds {left[0]}, from which engines would take these weights for another format. "
            "moeq removes only shards: delete that file, or choose another repository."
        )
    return present


def _check_visibility(remote: Remote, private: bool) -> None:
    if private and not remote.private:
        raise MoeqError(
            f"{remote.repo} is public, and --private was given. Make it private in its settings, "
            "or choose another repository."
        )


def _fingerprint(parcel: Parcel) -> list[tuple[int, int, int]]:
    statuses = (path.stat() for path in parcel.shards.values())
    return [(status.st_ino, status.st_size, status.st_mtime_ns) for status in statuses]


def _batches(parcel: Parcel) -> Iterator[dict[str, Path]]:
    batch: dict[str, Path] = {}
    sizes = parcel.sizes
    for number, (name, path) in enumerate(parcel.shards.items(), 1):
        batch[name] = path
        if sum(map(sizes.__getitem__, batch)) >= BATCH_BYTES or number == len(parcel.shards):
            log.info(f"Sending shards {number - len(batch) + 1} to {number} of {len(parcel.shards)}.")
            yield batch
            batch = {}


def _check_arrival(remote: Remote, sizes: dict[str, int]) -> None:
    """The Hub drops, without a word, any file that the repository's .gitignore names."""
    present = remote.files()
    if missing := [name for name, size in sizes.items() if present.get(name) != size]:
        raise RunError(
            f"{remote.repo} did not take {', '.join(missing[:3])}, so it is incomplete. "
            "Check that its .gitignore does not name them, then run the same command again."
        )
