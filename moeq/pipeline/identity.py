"""All that decides an output's bytes. Two runs may be mixed only if it is the same."""

import hashlib

from moeq.checkpoint.documents import Json, json_bytes
from moeq.pipeline.execute import calibration_text
from moeq.pipeline.plan import Plan
from moeq.version import __version__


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
        job["the calibration text"] = f"#{text_digest_of(plan)}"
        tokenizer = (source.folder / name for name in plan.side_files if "token" in name or "template" in name)
        job["the source's tokenizer"] = _digest(b"".join(path.read_bytes() for path in tokenizer))
    return job


def text_digest_of(plan: Plan) -> str:
    from moeq.model.text import text_digest

    return text_digest(calibration_text(plan.recipe))


def _digest(data: bytes) -> str:
    return f"#{hashlib.sha256(data).hexdigest()}"
