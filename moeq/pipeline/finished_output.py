"""An output that is finished: whether it is the one that a job would write, so that a rerun has nothing to do.

The output's own files tell, so a rerun may be on another machine.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from moeq.checkpoint.record import RECIPE, RECORD, Record, crc32_of, read_record
from moeq.json_types import Json
from moeq.pipeline.disk import disk_errors, sync_folder, write_durably
from moeq.pipeline.fingerprint import changes_between
from moeq.pipeline.job import Job, make_job
from moeq.pipeline.mixed_precision import candidate_schemes
from moeq.pipeline.output_folder import OutputExists, content_crc32, record_in
from moeq.pipeline.plan import Plan, make_plan
from moeq.pipeline.provenance import make_record
from moeq.pipeline.recipe import GATE_KEYS, recipe_yaml, saved_recipe


def finished_plan(draft: Plan, output: Path) -> Plan | None:
    """Return a job's final plan if `output` holds all of it, intact, or None if it holds no output of moeq's.

    Any other output is refused, with what sets it apart.
    """
    if (saved := record_in(output)) is None:
        return None
    plan = _with_saved_allocation(draft, saved)
    if difference := next(_differences(plan, saved, output), None):
        raise OutputExists(output, difference)
    return plan


def renew_gates(job: Job, output: Path) -> None:
    """Give a finished output the gates of a job that matches it. If it has them already, nothing is written."""
    saved = read_record(output)
    assert saved is not None
    recipe = _with_gates_of(job, saved)
    if recipe == saved.recipe:
        return
    text = recipe_yaml(recipe)
    record = replace(saved, recipe=recipe, files={**(saved.files or {}), RECIPE: content_crc32(text)})
    with disk_errors(output):
        for name, data in ((RECIPE, text), (RECORD, record.to_bytes())):
            write_durably(output / f".{name}.moeq-tmp", data)
            (output / f".{name}.moeq-tmp").replace(output / name)
            sync_folder(output)


def _with_gates_of(job: Job, saved: Record) -> Json:
    return saved_recipe(saved.recipe).with_gates_of(saved_recipe(make_record(job).recipe)).to_json()


def _with_saved_allocation(draft: Plan, saved: Record) -> Plan:
    """Return the plan in which `--bits` gives each layer its saved scheme, if those were chosen for the same budget."""
    source, asked = draft.job.source, draft.job.recipe
    if not asked.bits or saved.recipe.get("allocated_bits") != asked.bits:
        return draft
    chosen = {layer.index: saved_recipe(saved.recipe).scheme_of(layer.index).name for layer in source.layers}
    if not set(chosen.values()) <= {scheme.name for scheme in candidate_schemes(source, asked)}:
        return draft
    layers = {index: {"scheme": name} for index, name in chosen.items() if name != asked.scheme}
    job = make_job(source, replace(asked, bits=None, allocated_bits=asked.bits, layers=layers))
    if asked.calibration and not job.reads_text:  # the text only ranked the layers, so no digest of it was kept
        return draft
    return make_plan(job)


def _differences(plan: Plan, saved: Record, output: Path) -> Iterator[str]:
    """Yield what sets an output apart from a plan's, with all that is quick to find first."""
    job, recorded = plan.job, {**(saved.files or {}), **saved.shards}
    if changes := changes_between(_origin(saved), _origin(make_record(job))):
        yield changes
    if not (saved.revision or saved.source_fingerprint):  # a conversion has the record of the checkpoint that it read
        yield "the source may have changed: its record has neither a commit nor a fingerprint to tell by"
    if job.source.location.revision is None:
        # A fingerprint only samples the weights. Nobody can set a file's ctime back.
        finished_at = (output / RECORD).stat().st_mtime_ns
        for name in job.source.shards:
            if (job.source.folder / name).stat().st_ctime_ns >= finished_at:
                yield f"the source's {name} has been written to"
        for name in job.copied_files:
            if crc32_of(job.source.folder / name) != recorded.get(name):
                yield f"the source's {name} changed"
    for name, data in plan.documents.items():
        if content_crc32(data) != recorded.get(name):
            yield f"what goes into its {name} changed"
    for name in sorted(recorded.keys() ^ (set(plan.files) - {RECORD})):
        yield f"{name} has been added to the job's files, or dropped from them"
    for name in recorded:
        if not (output / name).is_file():
            yield f"its {name} has gone"
    renewed = content_crc32(recipe_yaml(_with_gates_of(job, saved)))  # `renew_gates` may have been cut short
    for name, crc32 in recorded.items():
        if crc32_of(output / name) not in (crc32, renewed if name == RECIPE else None):
            yield f"its {name} has been changed or damaged"


def _origin(record: Record) -> Json:
    """Return what a record says decided its bytes, in the form of a job's fingerprint."""
    return {
        "moeq's version": record.moeq_version,
        "the source": f"{record.source}@{record.revision}" if record.revision else record.source,
        "the source's weights or config": f"#{record.source_fingerprint}",
        **{key: value for key, value in record.recipe.items() if key not in GATE_KEYS},
        "the method": record.method,
        "the calibration text": f"#{record.calibration_sha256}",
    }
