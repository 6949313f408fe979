"""All that decides an output's bytes. Two runs may be mixed only if it is the same."""

import hashlib
import re

from moeq.checkpoint.documents import json_bytes
from moeq.json_types import Json
from moeq.pipeline.plan import Plan
from moeq.version import __version__

TOKENIZER_FILE = re.compile(r"[^/]*(token|template|vocab|merges)[^/]*|additional_chat_templates/.*")


def identify_job(plan: Plan) -> Json:
    """Keys read as the subject of "... changed". A value that starts with # is a digest, of no use to a reader."""
    source, origin = plan.source, plan.source.location
    job = {"moeq's version": __version__, "the command": "convert" if plan.lossless else "quantize"}
    job |= plan.recipe.to_json()
    job["the source"] = f"{origin.model}@{origin.revision}" if origin.revision else origin.model
    job["the source's config"] = _digest(json_bytes(source.documents))
    if origin.revision is None:  # hashing a terabyte would take as long as converting it
        for file in source.shards:
            status = (source.folder / file).stat()
            job[f"the source's {file}"] = f"#{status.st_size}@{status.st_mtime_ns}"
    if plan.reads_text:
        job["the calibration text"] = f"#{plan.calibration_sha256}"
        tokenizer = (source.folder / name for name in plan.side_files if TOKENIZER_FILE.fullmatch(name))
        job["the source's tokenizer"] = _digest(b"".join(path.read_bytes() for path in tokenizer))
    return job


def _digest(data: bytes) -> str:
    return f"#{hashlib.sha256(data).hexdigest()}"
