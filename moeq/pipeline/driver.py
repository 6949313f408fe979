"""One job from start to end: check it, claim the work folder, allocate bits, execute the plan, deliver the output."""

import logging
import time
from dataclasses import replace
from pathlib import Path

from moeq.checkpoint.record import RECIPE, RECORD, Record, crc32_of
from moeq.device import choose_device, cpu_threads
from moeq.errors import MoeqError
from moeq.json_types import Json
from moeq.pipeline.disk import copy_durably, disk_errors, write_durably
from moeq.pipeline.executor import Executor
from moeq.pipeline.fingerprint import job_fingerprint
from moeq.pipeline.finished_output import finished_plan, renew_gates
from moeq.pipeline.job import Job, make_job
from moeq.pipeline.journal import read_journals
from moeq.pipeline.mixed_precision import mixed_recipe
from moeq.pipeline.plan import Plan, make_plan
from moeq.pipeline.preflight import check_job, check_space, checked_output_path
from moeq.pipeline.provenance import make_record
from moeq.pipeline.ranks import Ranks, join_ranks
from moeq.pipeline.recipe import recipe_yaml
from moeq.pipeline.summary import summarize
from moeq.pipeline.surprises import warn_of_surprises
from moeq.pipeline.work_folder import WorkFolder
from moeq.pipeline.writer import create_shards, shard_checksums

log = logging.getLogger("moeq")

FEW_CORES = 2
"""The most cores with which RTN of a large model is quicker on a GPU."""
LARGE_MODEL_BYTES = 100 * 10**9


def write_checkpoint(
    job: Job, output: str | Path, *, device: str, stream: bool | None, overwrite: bool, dry_run: bool, distributed: bool
) -> Json:
    """Write a job's checkpoint, and return a summary. What can be refused is refused before any download or write.

    Those checks, and a dry run, go by a draft plan. It is also the final one, except with `--bits`: which layers get
    more bits depends on the weights, so the draft has them all in the narrowest scheme.
    """
    draft, began = make_plan(job), time.monotonic()
    output = checked_output_path(output, job.source)
    device = choose_device(device, worth_a_gpu=_is_worth_a_gpu(job))
    check_job(job)
    warn_of_surprises(draft)
    for reason, modules in job.skipped_modules.items():
        others = f", like {len(modules) - 1:,} more" if len(modules) > 1 else ""
        log.warning(f"{modules[0]} stays as it is{others}: {reason}.")
    fingerprint = job_fingerprint(job)
    if dry_run:
        work = WorkFolder(output)
        if not (summary := _summary_if_finished(draft, work, overwrite)):
            work.check(fingerprint, draft.files, overwrite)
            check_space(draft, work, stream)
        return (summary or summarize(draft, output)) | {"dry_run": True}

    with join_ranks(distributed) as ranks:
        work = WorkFolder(output)
        if any(other != (fingerprint, output) for other in ranks.all_gather((fingerprint, output))):
            raise MoeqError("The ranks were given different flags, texts or sources. Start all with the same command.")
        if not (summary := ranks.run_on_rank0(lambda: _summary_if_finished(draft, work, overwrite))):
            with disk_errors(work.path), work:
                already_done = ranks.run_on_rank0(lambda: work.claim(fingerprint, draft.files, overwrite))
                if not already_done:
                    streams = _fetch_source(draft, work, ranks, stream)
                    plan = _plan_mixed_precision(draft, work, ranks, device, streams) if job.recipe.bits else draft
                    _execute(plan, work, ranks, device)
                    ranks.run_on_rank0(lambda: work.deliver(overwrite))
                summary = ranks.run_on_rank0(lambda: work.state["summary"])
        ranks.run_on_rank0(lambda: renew_gates(job, output))
    return summary | {"dry_run": False, "ranks": ranks.world_size, "seconds": round(time.monotonic() - began, 2)}


def _summary_if_finished(draft: Plan, work: WorkFolder, overwrite: bool) -> Json | None:
    """Return the summary of the output, if an earlier run has finished this very job and no other has begun since."""
    if overwrite or work.is_begun or (plan := finished_plan(draft, work.output)) is None:
        return None
    unmeasured = dict.fromkeys(("device", "coverage", "smoothed_layers"))
    return summarize(plan, work.output) | {"up_to_date": True, **unmeasured}


def _is_worth_a_gpu(job: Job) -> bool:
    """Return whether a GPU would repay the seconds that torch takes to load.

    A core rounds about 2 GB a second by RTN, so a few of them outrun a disk.
    """
    if job.reads_text:
        return True
    return not job.lossless and cpu_threads() <= FEW_CORES and job.source.nbytes > LARGE_MODEL_BYTES


def _fetch_source(plan: Plan, work: WorkFolder, ranks: Ranks, stream: bool | None) -> bool:
    """Check every rank's disks, download the source, and return whether its shards are streamed instead."""
    choices = ranks.run_on_all(lambda: check_space(plan, work, stream))
    streams = any(choices)
    if streams and stream is None and not choices[0]:  # only the first rank's messages are shown
        log.warning(f"Streaming the source, since rank {choices.index(True)} has no room to download it.")
    ranks.run_on_all(lambda: plan.job.source.fetch(shards=not streams))
    return streams


def _plan_mixed_precision(draft: Plan, work: WorkFolder, ranks: Ranks, device: str, streams: bool) -> Plan:
    """Allocate a job's `--bits` among its layers, and return the plan for the schemes that they get."""
    recipe = ranks.run_on_rank0(lambda: mixed_recipe(draft, work, device))
    plan = make_plan(make_job(draft.job.source, replace(recipe, allocated_bits=draft.job.recipe.bits)))
    ranks.run_on_rank0(lambda: check_space(plan, work, streams))
    return plan


def _execute(plan: Plan, work: WorkFolder, ranks: Ranks, device: str) -> None:
    """Build all of a plan's files in the work folder, and save the summary in its state."""
    record, summary = make_record(plan.job), summarize(plan, work.output)
    ranks.run_on_rank0(lambda: work.announce(plan.files))
    ranks.run_on_rank0(lambda: create_shards(plan, work))
    finished = ranks.run_on_rank0(lambda: set(read_journals(work.path)))
    if finished:
        log.info(f"Resuming: {len(finished):,} of {len(plan.tasks):,} steps are done.")
    coverage, expert_counts, smoothing = Executor(plan, work, ranks, device, finished).run()
    if not plan.job.lossless:
        record = replace(record, expert_counts=expert_counts, smoothing=smoothing)
    summary |= {"device": device, "coverage": coverage, "smoothed_layers": len(record.smoothing or ())}
    ranks.run_on_rank0(lambda: _write_small_files(plan, record, work))
    ranks.run_on_rank0(lambda: work.save_state(summary=summary))


def _write_small_files(plan: Plan, record: Record, work: WorkFolder) -> None:
    """Write every file but the shards, and last the record, with the checksums of all the others."""
    copied, documents = plan.job.copied_files, plan.documents | {RECIPE: recipe_yaml(record.recipe)}
    for name in copied:
        copy_durably(plan.job.source.folder / name, work.checkpoint / name)
    for name, data in documents.items():
        write_durably(work.checkpoint / name, data)
    in_place = [plan.smoothing_file.name] if plan.smoothing_file else []
    record = replace(
        record,
        shards=shard_checksums(plan, read_journals(work.path)),
        files={name: crc32_of(work.checkpoint / name) for name in sorted([*copied, *documents, *in_place])},
    )
    write_durably(work.checkpoint / RECORD, record.to_bytes())
