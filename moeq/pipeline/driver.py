"""One job from start to end: plan, claim the work folder, execute, seal, publish."""

import logging
import os
import time
from dataclasses import replace
from pathlib import Path

from moeq.checkpoint.location import expanded
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.record import RECIPE, RECORD, Record, crc32_of
from moeq.device import choose_device, cpu_threads
from moeq.display.checkpoint import experts_text, format_text, loaders_text
from moeq.display.text import size_text
from moeq.errors import MoeqError
from moeq.json_types import Json
from moeq.pipeline.disk import check_free_space, copy_durably, disk_errors, write_durably
from moeq.pipeline.executor import Execution
from moeq.pipeline.fingerprint import identify_job
from moeq.pipeline.layer_schemes import wider_schemes
from moeq.pipeline.output_folder import work_folders
from moeq.pipeline.plan import Plan, make_plan
from moeq.pipeline.provenance import record_of
from moeq.pipeline.ranks import Ranks, join_ranks
from moeq.pipeline.recipe import Recipe, load_recipe, recipe_yaml
from moeq.pipeline.summary import summarize
from moeq.pipeline.work_folder import Staging
from moeq.pipeline.writer import Writer, create_shards, read_journals, shard_checksums

log = logging.getLogger("moeq")

# A core rounds about 2 GB a second, so a few of them outrun a disk. A GPU repays the seconds that
# torch takes to load only where the cores are few and the model is large.
FEW_CORES, LARGE_MODEL = 2, 100 * 10**9


def run(plan: Plan, output: str | Path, device: str, overwrite: bool, dry_run: bool, distributed: bool) -> Json:
    """Write a plan's checkpoint, and return a summary. What can be refused is refused before any download or write."""
    began, output = time.monotonic(), _output_path(output, plan.source)
    rounds_long = not plan.lossless and cpu_threads() <= FEW_CORES and plan.source.nbytes > LARGE_MODEL
    device = choose_device(device, worth_a_gpu=plan.reads_text or rounds_long)
    if plan.recipe.bits:
        wider_schemes(plan.source, plan.recipe)
    _check_side_files(plan)
    job = identify_job(plan)
    if plan.reads_text:
        from moeq.modeling.text.tokenizer import load_tokenizer

        load_tokenizer(plan.source)
    _warn_of_source(plan.source)
    if dry_run:
        staging = Staging(output)
        staging.check(job, plan.files, overwrite)
        _check_space(plan, staging)
        return _summary(plan, output) | {"dry_run": True}

    with join_ranks(distributed) as ranks:
        staging = Staging(output)
        if any(other != (job, output) for other in ranks.all_gather((job, output))):
            raise MoeqError("The ranks were given different flags, texts or sources. Start all with the same command.")
        with disk_errors(staging.folder), staging:
            if not ranks.run_on_rank0(lambda: staging.claim(job, plan.files, overwrite)):
                _build(plan, staging, ranks, device)
                ranks.run_on_rank0(lambda: staging.publish(overwrite))
            summary = ranks.run_on_rank0(lambda: staging.state["summary"])
    return summary | {"dry_run": False, "ranks": ranks.size, "seconds": round(time.monotonic() - began, 2)}


def _build(plan: Plan, staging: Staging, ranks: Ranks, device: str) -> None:
    ranks.run_on_rank0(lambda: _check_space(plan, staging))
    ranks.run_on_all(plan.source.fetch)
    if plan.recipe.bits:
        plan = make_plan(plan.source, ranks.run_on_rank0(lambda: _allocate_bits(plan, staging, device)))
        ranks.run_on_rank0(lambda: _check_space(plan, staging))
    record, summary = record_of(plan), _summary(plan, staging.output)
    log.info(f"Writing {size_text(summary['output_bytes'])} as {format_text(summary)}: {experts_text(summary)}.")
    log.info(loaders_text(summary, str(staging.output)))

    ranks.run_on_rank0(lambda: staging.announce(plan.files))
    ranks.run_on_rank0(lambda: create_shards(plan, staging))
    finished = ranks.run_on_rank0(lambda: set(read_journals(staging)))
    if finished:
        log.info(f"Resuming: {len(finished):,} of {len(plan.tasks):,} steps are done.")
    coverage = Execution(plan, finished, Writer(plan, staging), ranks, staging.folder, device).run()
    ranks.run_on_rank0(lambda: _write_small_files(plan, record, staging))
    ranks.run_on_rank0(lambda: staging.save_state(summary=summary | {"device": device, "coverage": coverage}))


def _summary(plan: Plan, output: Path) -> Json:
    return summarize(plan, output) | {"left_behind": plan.source.side_files.left_behind}


def _warn_of_source(source: Checkpoint) -> None:
    if source.family is None:
        log.warning(
            f"model_type {source.model_type} is not listed. Its experts were found by their names and shapes "
            f"({source.layers[0].codec.naming.name}), and verify checks them without the router. "
            "The engines named load this format; whether they know the model is not checked."
        )
    if left_behind := source.side_files.left_behind:
        log.warning(f"Not copied (other copies of the weights, training state, dead links): {', '.join(left_behind)}.")


def _output_path(output: str | Path, source: Checkpoint) -> Path:
    """Return the output's real path, or refuse one that overlaps the source or holds the files that it links to."""
    path = expanded(output).resolve()
    read = [source.folder, *((source.folder / shard).resolve() for shard in source.shards)]
    written = [path, *map(expanded, work_folders(path))]
    if path.is_relative_to(source.folder) or any(one.is_relative_to(folder) for one in read for folder in written):
        raise MoeqError(f"{path} overlaps the source, {source.folder}, which moeq never writes to. Choose another -o.")
    return path


def _check_side_files(plan: Plan) -> None:
    """Refuse a side file that cannot be read, since they are copied last. A Hub model's may be yet to come."""
    for name in plan.side_files:
        path = plan.source.folder / name
        if path.exists() and not os.access(path, os.R_OK):
            raise MoeqError(f"Cannot read {path}, which the output copies. Change its permissions, or move it away.")


def _check_space(plan: Plan, staging: Staging) -> None:
    needed = sum(shard.size for shard in plan.shards) + sum(map(len, plan.documents.values()))
    needed += sum(plan.source.side_files.sizes[name] for name in plan.side_files)
    needed -= sum(512 * path.stat().st_blocks for path in staging.building.glob("*.safetensors"))
    check_free_space(staging.folder, needed)


def _allocate_bits(plan: Plan, staging: Staging, device: str) -> Recipe:
    """The recipe with each layer's scheme written out. It is remembered, so that a resumed run need not measure."""
    source, recipe = plan.source, plan.recipe
    assert recipe.bits is not None
    if (layers := staging.state.get("layers")) is None:
        from moeq.calibration.bit_allocation import allocate_bits

        log.info(f"Measuring each layer's sensitivity, to spend {recipe.bits:g} bits per weight.")
        candidates, text = wider_schemes(source, recipe), plan.calibration_text
        chosen = allocate_bits(source, candidates, recipe.bits, text, recipe.calibration_tokens, device)
        layers = {str(index): scheme.name for index, scheme in chosen.items() if scheme.name != recipe.scheme}
        staging.save_state(layers=layers)
    return replace(recipe, bits=None, layers=load_recipe(layers=layers).layers)


def _write_small_files(plan: Plan, record: Record, staging: Staging) -> None:
    """Write all but the shards, and last the record, which lists them."""
    documents = plan.documents | {RECIPE: recipe_yaml(record.recipe)}
    for name in plan.side_files:
        copy_durably(plan.source.folder / name, staging.building / name)
    for name, data in documents.items():
        write_durably(staging.building / name, data)
    record = replace(
        record,
        shards=shard_checksums(plan, read_journals(staging)),
        files={name: crc32_of(staging.building / name) for name in sorted([*plan.side_files, *documents])},
    )
    write_durably(staging.building / RECORD, record.to_bytes())
