"""One job from start to end: plan, claim the work folder, execute, seal, publish."""

import logging
import os
import shutil
import time
from dataclasses import replace
from pathlib import Path

from moeq.checkpoint.documents import Json
from moeq.checkpoint.location import expanded
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.record import RECIPE, RECORD, Record
from moeq.device import choose_device, cpu_threads
from moeq.display.checkpoint import experts_text, format_text, loaders_text
from moeq.errors import MoeqError
from moeq.pipeline.choices import wider_schemes
from moeq.pipeline.execute import Execution, calibration_text
from moeq.pipeline.identity import identify_job
from moeq.pipeline.plan import Plan, make_plan
from moeq.pipeline.recipe import Recipe, load_recipe, recipe_yaml
from moeq.pipeline.recording import record_of
from moeq.pipeline.staging import Staging, disk_errors, write_durably
from moeq.pipeline.summary import summarize
from moeq.pipeline.team import Team, join_team
from moeq.pipeline.writer import Writer, create_shards, read_journals, shard_checksums
from moeq.progress import size_text

log = logging.getLogger("moeq")

# A core rounds about 2 GB a second, so a few of them outrun a disk. A GPU repays the seconds that
# torch takes to load only where the cores are few and the model is large.
FEW_CORES, LARGE_MODEL = 2, 100 * 10**9


def run(plan: Plan, output: str | Path, device: str, overwrite: bool, dry_run: bool) -> Json:
    """Everything that can be refused is refused before the first byte is written or downloaded."""
    began, staging = time.monotonic(), Staging(_output_path(output, plan.source))
    rounds_long = not plan.lossless and cpu_threads() <= FEW_CORES and plan.source.nbytes > LARGE_MODEL
    device = choose_device(device, worth_a_gpu=plan.reads_text or rounds_long)
    if plan.recipe.bits:
        wider_schemes(plan.source, plan.recipe)
    if plan.source.family is None:
        log.warning(
            f"model_type {plan.source.model_type} is not listed. Its experts were found by their names and shapes "
            f"({plan.source.layers[0].codec.storage.name}), and verify checks them without the router. "
            "The engines named load this format; whether they know the model is not checked."
        )
    job = identify_job(plan)
    if not staging.folder.exists():
        staging.check_output(overwrite)
    if dry_run:
        _check_space(plan, staging)
        return summarize(plan, staging.output) | {"dry_run": True}

    with join_team() as team, disk_errors(staging.folder), staging:
        if any(other != job for other in team.gather(job)):
            raise MoeqError("The ranks were given different flags, texts or sources. Start all with the same command.")
        if not team.lead(lambda: staging.claim(job, overwrite)):
            _build(plan, staging, team, device)
            team.lead(lambda: staging.publish(overwrite))
        summary = team.lead(lambda: staging.recall("summary"))
    return summary | {"dry_run": False, "ranks": team.size, "seconds": round(time.monotonic() - began, 2)}


def _build(plan: Plan, staging: Staging, team: Team, device: str) -> None:
    team.lead(lambda: _check_space(plan, staging))
    team.each(plan.source.fetch)
    if plan.recipe.bits:
        plan = make_plan(plan.source, team.lead(lambda: _allocate_bits(plan, staging, device)))
        team.lead(lambda: _check_space(plan, staging))
    record, summary = record_of(plan), summarize(plan, staging.output)
    log.info(f"Writing {size_text(summary['output_bytes'])} as {format_text(summary)}: {experts_text(summary)}.")
    log.info(loaders_text(summary, str(staging.output)))

    team.lead(lambda: create_shards(plan, staging))
    finished = team.lead(lambda: set(read_journals(staging)))
    if finished:
        log.info(f"Resuming: {len(finished):,} of {len(plan.tasks):,} steps are done.")
    coverage = Execution(plan, finished, Writer(plan, staging), team, staging.folder, device).run()
    team.lead(lambda: _write_small_files(plan, record, staging))
    team.lead(lambda: staging.remember("summary", summary | {"device": device, "coverage": coverage}))


def _output_path(output: str | Path, source: Checkpoint) -> Path:
    path = expanded(output).resolve()
    if path.is_relative_to(source.folder) or source.folder.is_relative_to(path):
        raise MoeqError(f"{path} overlaps the source, {source.folder}, which moeq never writes to. Choose another -o.")
    return path


def _check_space(plan: Plan, staging: Staging) -> None:
    needed = sum(shard.size for shard in plan.shards) + sum(map(len, plan.documents.values()))
    needed += sum((plan.source.folder / name).stat().st_size for name in plan.side_files)
    needed -= sum(512 * path.stat().st_blocks for path in staging.building.glob("*.safetensors"))
    existing = next(folder for folder in staging.output.parents if folder.exists())
    if needed > (free := shutil.disk_usage(existing).free):
        raise MoeqError(
            f"{staging.output} needs {size_text(needed)}, and {existing} has {size_text(free)} free. "
            "Free some space, or choose another -o."
        )


def _allocate_bits(plan: Plan, staging: Staging, device: str) -> Recipe:
    """The recipe with each layer's scheme written out. It is remembered, so that a resumed run need not measure."""
    source, recipe = plan.source, plan.recipe
    assert recipe.bits is not None
    if (layers := staging.recall("layers")) is None:
        from moeq.model.allocate import allocate_bits

        log.info(f"Measuring each layer's sensitivity, to spend {recipe.bits:g} bits per weight.")
        candidates, text = wider_schemes(source, recipe), calibration_text(recipe)
        chosen = allocate_bits(source, candidates, recipe.bits, text, recipe.calibration_tokens, device)
        layers = {str(index): scheme.name for index, scheme in chosen.items() if scheme.name != recipe.scheme}
        staging.remember("layers", layers)
    return replace(recipe, bits=None, layers=load_recipe(layers=layers).layers)


def _write_small_files(plan: Plan, record: Record, staging: Staging) -> None:
    record = replace(record, shards=shard_checksums(plan, read_journals(staging)))
    for name in plan.side_files:
        (path := staging.building / name).parent.mkdir(parents=True, exist_ok=True)
        with (plan.source.folder / name).open("rb") as original, path.open("wb") as copy:
            shutil.copyfileobj(original, copy)
            copy.flush()
            os.fsync(copy.fileno())
    for name, data in (plan.documents | {RECIPE: recipe_yaml(record.recipe), RECORD: record.to_bytes()}).items():
        write_durably(staging.building / name, data)
