"""The checks that refuse a job before a weight is downloaded or a byte is written. A dry run makes them all."""

import logging
import os
from dataclasses import replace
from pathlib import Path

from moeq.checkpoint.free_space import Need
from moeq.checkpoint.location import expanded
from moeq.checkpoint.oddities import oddities
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.record import RECIPE
from moeq.checkpoint.streaming import choose_streaming
from moeq.errors import MoeqError
from moeq.pipeline.job import Job
from moeq.pipeline.mixed_precision import candidate_schemes
from moeq.pipeline.output_folder import record_in, work_folders
from moeq.pipeline.plan import Plan
from moeq.pipeline.provenance import changed_inputs
from moeq.pipeline.recipe import UNSAVED_TEXT, saved_recipe
from moeq.pipeline.work_folder import WorkFolder

log = logging.getLogger("moeq")

STAT_BLOCK_BYTES = 512


def checked_output_path(output: str | Path, source: Checkpoint) -> Path:
    """Return the output's real path, or refuse one that overlaps the source or holds the files that it links to."""
    path = expanded(output).resolve()
    read = [source.folder, *((source.folder / shard).resolve() for shard in source.shards)]
    written = [path, *map(expanded, work_folders(path))]
    if path.is_relative_to(source.folder) or any(one.is_relative_to(folder) for one in read for folder in written):
        raise MoeqError(f"{path} overlaps the source, {source.folder}, which moeq never writes to. Choose another -o.")
    return path


def check_job(job: Job) -> None:
    """Refuse a job that would fail only after long work, and warn of what is unusual in its source."""
    if job.recipe.bits:
        candidate_schemes(job.source, job.recipe)
    _check_copied_files(job)
    if job.reads_text and UNSAVED_TEXT in job.recipe.calibration:
        raise MoeqError(
            "This recipe was calibrated on a list of strings, which is saved nowhere. "
            "Give its texts again, with `calibration=` or --calibration."
        )
    if job.calibration_sha256 is not None:  # taking the digest refuses a text that cannot be read
        from moeq.modeling.text.tokenizer import load_tokenizer

        load_tokenizer(job.source)
    if job.recipe.shared_experts and not job.shared_as_routed:
        log.warning("--shared-experts changes nothing: no quantized layer of this model has shared experts.")
    _warn_of_source(job.source)
    _warn_of_changes_since_saved(job)


def check_space(plan: Plan, work: WorkFolder, stream: bool | None) -> bool:
    """Refuse a plan whose files and download do not fit on the disks, and return whether to stream the source.

    The files are built in the work folder and then renamed, so they count once, less what an earlier run has written.
    """
    needed = sum(file.size for file in plan.tensor_files) + sum(map(len, plan.documents.values()))
    needed += sum(plan.job.source.side_files.sizes[name] for name in plan.job.copied_files)
    needed += _bytes_for_wider_layers(plan.job) if plan.job.recipe.bits else 0
    needed -= sum(STAT_BLOCK_BYTES * path.stat().st_blocks for path in work.checkpoint.glob("*.safetensors"))
    return choose_streaming(plan.job.source, stream, [Need("the output", work.path, needed, "choose another -o")])


def _bytes_for_wider_layers(job: Job) -> int:
    """Return the most that `--bits` can add to its draft plan, which has every layer in the narrowest scheme."""
    from moeq.calibration.bit_allocation import layer_bits

    layers, candidates = job.source.layers, candidate_schemes(job.source, job.recipe)
    least, most = (sum(layer_bits(layer, scheme) for layer in layers) for scheme in (candidates[0], candidates[-1]))
    budget = (job.recipe.bits or 0) * sum(layer.shape.count * layer.shape.weights_each for layer in layers)
    return max(0, int(min(budget, most) - least) // 8)


def _check_copied_files(job: Job) -> None:
    """Refuse a side file that cannot be read, since those are copied last. A Hub model's may be yet to come."""
    for name in job.copied_files:
        path = job.source.folder / name
        if path.exists() and not os.access(path, os.R_OK):
            raise MoeqError(f"Cannot read {path}, which the output copies. Change its permissions, or move it away.")


def _warn_of_changes_since_saved(job: Job) -> None:
    """Say why the recipe of an earlier output will not make it again. It may be meant for a new model, so go on."""
    file = job.recipe.file
    if file is None or file.name != RECIPE or (record := record_in(file.parent)) is None:
        return
    if job.recipe.calibration != saved_recipe(record.recipe).calibration:
        record = replace(record, calibration_sha256=None)  # the user has chosen other texts
    for change in changed_inputs(record, job.source):
        log.warning(f"This run will not give the bytes of {file.parent}. {change}")


def _warn_of_source(source: Checkpoint) -> None:
    if source.family is None:
        log.warning(
            f"model_type {source.model_type} is not listed. Its experts were found by their names and shapes "
            f"({source.layers[0].codec.naming.name}), and verify checks them without the router. "
            "The engines named load this format; whether they know the model is not checked."
        )
    for oddity in oddities(source):
        log.warning(oddity)
    if left_behind := source.side_files.left_behind:
        log.warning(f"Not copied (other copies of the weights, training state, dead links): {', '.join(left_behind)}.")
