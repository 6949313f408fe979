"""The rules for the repository that an upload goes to: who may see it, and what may be replaced in it."""

import re
from dataclasses import dataclass

from moeq.checkpoint.index import INDEX
from moeq.checkpoint.record import ACCURACY, RECORD, SMOOTHING, Record
from moeq.errors import MoeqError, RunError
from moeq.formats.checkpoints.registry import QUANT_CONFIG_FILES
from moeq.publish.manifest import UploadManifest
from moeq.publish.model_files import is_model_file
from moeq.publish.refs import Address, Refs, fetch_refs
from moeq.publish.repository import MAIN, Repository
from moeq.publish.source_repo import SourceRepo

SHARD_NAME = re.compile(r"model(?:(?:\.safetensors)?-\d+-of-\d+)?\.safetensors", re.ASCII)
RANK_FOLDER = re.compile(r"^rank\d+/")
SOURCE_ACCESS = {
    "public": "the source is public",
    "gated": "the source is gated",
    "private": "the source is private, or this token cannot find it",
    "local": "the source is a local folder",
    "unchecked": "the Hub was not asked about the source",
}
"""The words for who can see the source, as messages give them."""
MOST_NAMED = 8
"""The most files that a message names."""


@dataclass(frozen=True)
class Visibility:
    """Whether the repository is private, and why."""

    private: bool
    reason: str


def choose_visibility(
    existing: Repository | None, source: SourceRepo, record: Record, *, private: bool, public: bool
) -> Visibility:
    """Return a new repository's visibility, or check an existing one's, which moeq never changes."""
    if existing is None:
        if private:
            return Visibility(True, "--private was given")
        if public:
            return Visibility(False, "--public was given")
        return Visibility(source.access != "public", SOURCE_ACCESS[source.access])
    if existing.private and public:
        raise MoeqError(
            f"{existing.id} is private, and --public was given. Make it public in its settings, or leave out --public."
        )
    if not existing.private and private:
        raise MoeqError(
            f"{existing.id} is public, and --private was given. Make it private in its settings, "
            "or choose another repository."
        )
    if not (existing.private or public or source.access == "public" or _holds_model(existing, source, record)):
        raise MoeqError(
            f"{existing.id} is public and does not hold this model yet, and {SOURCE_ACCESS[source.access]}. "
            "To publish it to everyone, add --public. Or else choose a new repository, which will be private."
        )
    return Visibility(existing.private, "the repository already is")


def _holds_model(repository: Repository, source: SourceRepo, record: Record) -> bool:
    """Return whether the repository has these very shards, or others made from the same commit of a Hub source."""
    published = repository.record
    if source.id and (published.get("source"), published.get("revision")) == (source.id, source.revision):
        return True
    return published.get("crc32") == record.shards


def stale_files(repository: Repository, manifest: UploadManifest) -> list[str]:
    """Return an earlier model's files that the upload lacks, and that loaders or readers would take for its own."""

    def is_stale(name: str) -> bool:
        own_name = RANK_FOLDER.sub("", name)
        if name in (ACCURACY, SMOOTHING, *QUANT_CONFIG_FILES) or own_name == INDEX or SHARD_NAME.fullmatch(own_name):
            return True
        return name in repository.uploaded and is_model_file(name)

    return sorted(filter(is_stale, repository.files.keys() - {*manifest.shards, *manifest.files, RECORD}))


def check_overwrites(address: Address, refs: Refs, manifest: UploadManifest, overwrite: bool) -> list[str]:
    """Return the files to replace or remove that are not as moeq uploaded them. Refuse those unless `overwrite`.

    Another branch loses nothing that main still holds. A pull request is judged as if it were merged.
    """
    repository = refs.head
    touched = repository.files.keys() & {*manifest.shards, *manifest.files, RECORD, *stale_files(repository, manifest)}
    lost = [
        name
        for name in sorted(touched)
        if repository.sha256(name) not in (repository.uploaded.get(name), manifest.sha256.get(name))
    ]
    if address.branch != MAIN:
        lost = [name for name in lost if refs.main.sha256(name) != repository.sha256(name)]
    if lost and not overwrite:
        edited = [name for name in lost if name in repository.uploaded]
        foreign = [name for name in lost if name not in repository.uploaded]
        kinds = {"changed since moeq uploaded there": edited, "which moeq has no record of uploading": foreign}
        losses = "; and ".join(f"{_listed(names)}, {kind}" for kind, names in kinds.items() if names)
        raise MoeqError(
            f"{repository} would lose {losses}. Choose another repository, or add --overwrite to replace them."
        )
    return lost


def check_tag(tagged: Repository | None, manifest: UploadManifest) -> None:
    """Refuse a tag that exists, unless it names this very upload. Readers pin a tag, so moeq never moves one."""
    if tagged is None:
        return
    expected = {**manifest.sha256, **{name: tagged.uploaded.get(name, "") for name in manifest.shards}}
    if tagged.record.get("crc32") != manifest.record.shards or any(
        tagged.sha256(name) != digest for name, digest in expected.items()
    ):
        raise MoeqError(
            f"{tagged.id} has the tag {tagged.ref} already, on other files, and moeq never moves a tag. "
            "Give --tag another name, or delete that tag on the Hub."
        )


def recheck_repository(address: Address, manifest: UploadManifest, private: bool, overwrite: bool) -> Repository:
    """Return what the commit builds on as it is now, checked again, since it may have changed during a long step."""
    if (refs := fetch_refs(address, manifest.record)) is None:
        raise RunError(f"{address.repo} has been removed during the upload. Run the same command again.")
    if private and not refs.main.private:
        raise MoeqError(f"{address.repo} is public, and was to be private. Make it private in its settings.")
    check_tag(refs.tagged, manifest)
    check_overwrites(address, refs, manifest, overwrite)
    return refs.head


def _listed(names: list[str]) -> str:
    listed = ", ".join(names[:MOST_NAMED])
    if len(names) > MOST_NAMED:
        listed += f" and {len(names) - MOST_NAMED} more"
    return listed
