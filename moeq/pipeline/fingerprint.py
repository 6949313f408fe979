"""A job's fingerprint: all that decides its bytes. Ranks and resumed runs may share work only if theirs are equal."""

import hashlib
import re

from moeq.checkpoint.documents import json_bytes
from moeq.json_types import Json
from moeq.pipeline.job import Job
from moeq.version import __version__

TOKENIZER_FILE = re.compile(r"[^/]*(token|template|vocab|merges)[^/]*|additional_chat_templates/.*")


def job_fingerprint(job: Job) -> Json:
    """Return the settings, the version, and digests of the source and the text.

    Each key reads as the subject of "... changed". A value that starts with # is a digest, of no use to a reader.
    """
    source, origin = job.source, job.source.location
    fingerprint = {"moeq's version": __version__, "the command": "convert" if job.lossless else "quantize"}
    fingerprint |= job.recipe.without_gates().to_json()
    fingerprint["the source"] = f"{origin.model}@{origin.revision}" if origin.revision else origin.model
    fingerprint["the source's config"] = _digest(json_bytes(source.documents))
    if origin.revision is None:  # hashing a terabyte would take as long as converting it
        for file in source.shards:
            status = (source.folder / file).stat()
            fingerprint[f"the source's {file}"] = f"#{status.st_size}@{status.st_mtime_ns}"
    if job.reads_text:
        fingerprint["the calibration text"] = f"#{job.calibration_sha256}"
        tokenizer = (source.folder / name for name in job.copied_files if TOKENIZER_FILE.fullmatch(name))
        fingerprint["the source's tokenizer"] = _digest(b"".join(path.read_bytes() for path in tokenizer))
    return fingerprint


def changes_between(earlier: Json, fingerprint: Json) -> str:
    """Return the first few differences between two jobs' fingerprints, in words."""
    changes = []
    for key in {**earlier, **fingerprint}:
        before, now = earlier.get(key), fingerprint.get(key)
        if before == now:
            continue
        if str(before).startswith("#") or str(now).startswith("#"):
            changes.append(f"{key} changed")
        else:
            changes.append(f"{key} changed from {before} to {now}")
    return "; ".join(changes[:5])


def _digest(data: bytes) -> str:
    return f"#{hashlib.sha256(data).hexdigest()}"
