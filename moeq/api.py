"""The public functions, one for each command.

Keywords are the flags, and each returns what `--json` prints. Each imports what it needs when it is called, so that
`import moeq` and `moeq --help` are quick.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from moeq.arguments import checked
from moeq.planning.result import PlanResult

Texts = str | Path | Sequence[str | Path | Sequence[str]]
"""A text's path or Hub address, a list of those, or a list of strings that are the text itself."""


@checked
def inspect(model: str | Path, *, revision: str | None = None) -> dict[str, Any]:
    """Return what a folder or a Hub model holds, and its size in each scheme, from its headers alone."""
    from moeq.checkpoint.reader import Checkpoint
    from moeq.inspection import describe_checkpoint

    return describe_checkpoint(Checkpoint.open(model, revision, weights=False))


@checked
def plan(
    model: str | Path,
    *,
    gpu: str | Sequence[str],
    gpus: int = 1,
    engine: str | None = None,
    context: int | None = None,
    revision: str | None = None,
) -> PlanResult:
    """Return what to run for `model` on `gpus` GPUs of the kind `gpu`, from its headers alone.

    `choices` has the checkpoints that would load there, best first, each with its sizes, its loss and its commands.
    Given several kinds of GPU, each choice is one checkpoint that serves on all. `context` is the number of tokens that
    the KV cache must hold.
    """
    from moeq.planning.planner import plan_serving

    return plan_serving(model, revision, [gpu] if isinstance(gpu, str) else gpu, gpus, engine, context)


@checked
def quantize(
    model: str | Path,
    output: str | Path | None = None,
    *,
    scheme: str | None = None,
    target: str | None = None,
    engine: str | None = None,
    format: str | None = None,
    tp: int | None = None,
    group_size: int | str | None = None,
    method: str | None = None,
    calibration: Texts | None = None,
    calibration_tokens: int | None = None,
    text_column: str | None = None,
    sequence_length: int | None = None,
    smooth: bool | None = None,
    static_activations: bool | None = None,
    shared_experts: bool | None = None,
    dense: str | None = None,
    kv_cache: str | None = None,
    bits: float | None = None,
    recipe: str | Path | Mapping[str, Any] | None = None,
    max_shard_size: int | str | None = None,
    device: str = "auto",
    revision: str | None = None,
    stream: bool | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    distributed: bool = False,
) -> dict[str, Any]:
    """Quantize the experts of `model` into the folder `output`. A keyword that is not None overrides the recipe."""
    from moeq.checkpoint.reader import Checkpoint
    from moeq.pipeline.driver import write_checkpoint
    from moeq.pipeline.job import make_job
    from moeq.pipeline.recipe import load_recipe

    settings = load_recipe(
        recipe,
        scheme=scheme,
        target=target,
        engine=engine,
        format=format,
        tp=tp,
        group_size=group_size,
        method=method,
        calibration=calibration,
        calibration_tokens=calibration_tokens,
        text_column=text_column,
        sequence_length=sequence_length,
        smooth=smooth,
        static_activations=static_activations,
        shared_experts=shared_experts,
        dense=dense,
        kv_cache=kv_cache,
        bits=bits,
        max_shard_size=max_shard_size,
    )
    settings.scheme_of()  # a missing scheme is refused before the model is looked for
    source = Checkpoint.open(model, revision, weights=False)
    source.check_loadable()
    if output is None:
        output = "-".join(filter(None, (source.location.name, settings.scheme, settings.target)))
    job = make_job(source, settings)
    return write_checkpoint(
        job, output, device=device, stream=stream, overwrite=overwrite, dry_run=dry_run, distributed=distributed
    )


@checked
def convert(
    checkpoint: str | Path,
    output: str | Path,
    *,
    target: str | None = None,
    engine: str | None = None,
    format: str | None = None,
    tp: int | None = None,
    kv_cache: str | None = None,
    max_shard_size: int | str | None = None,
    revision: str | None = None,
    stream: bool | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    distributed: bool = False,
) -> dict[str, Any]:
    """Write the same codes and scales in another layout or format. It refuses rather than round again."""
    from moeq.checkpoint.reader import Checkpoint
    from moeq.checkpoint.record import read_record
    from moeq.pipeline.driver import write_checkpoint
    from moeq.pipeline.job import make_job
    from moeq.pipeline.recipe import load_recipe

    source = Checkpoint.open(checkpoint, revision, weights=False)
    source.check_loadable()
    if max_shard_size is None and (record := read_record(source.folder)):
        max_shard_size = record.recipe.get("max_shard_size")
    settings = load_recipe(
        target=target, engine=engine, format=format, tp=tp, kv_cache=kv_cache, max_shard_size=max_shard_size
    )
    job = make_job(source, settings, lossless=True)
    return write_checkpoint(
        job, output, device="cpu", stream=stream, overwrite=overwrite, dry_run=dry_run, distributed=distributed
    )


@checked
def verify(
    checkpoint: str | Path,
    *,
    against: str | Path | None = None,
    engine: str | None = None,
    target: str | None = None,
    quick: bool = False,
    text: Texts | None = None,
    tokens: int = 4096,
    text_column: str | None = None,
    sequence_length: int | None = None,
    max_kl: float | None = None,
    max_kl_p99: float | None = None,
    min_top1: float | None = None,
    baseline: str | Path | None = None,
    recipe: str | Path | Mapping[str, Any] | None = None,
    weights_only: bool = False,
    tp: int = 1,
    ep: int = 1,
    report: str | Path | None = None,
    device: str = "auto",
    revision: str | None = None,
    stream: bool | None = None,
) -> dict[str, Any]:
    """Check a checkpoint against its source. A failed check raises nothing: see `passed` and `problems`."""
    from moeq.verification.gates import Gates
    from moeq.verification.options import VerifyOptions
    from moeq.verification.report.output_file import report_path, write_report
    from moeq.verification.verify import verify_checkpoint

    page = None if report is None else report_path(report)
    options = VerifyOptions(
        against=against,
        engine=engine,
        target=target,
        quick=quick,
        text=text,
        tokens=tokens,
        text_column=text_column,
        sequence_length=sequence_length,
        gates=Gates(max_kl, max_kl_p99, min_top1, baseline),
        recipe=recipe,
        weights_only=weights_only,
        tp=tp,
        ep=ep,
        device=device,
        stream=stream,
    )
    result = verify_checkpoint(checkpoint, revision, options)
    if page is not None:
        from moeq.verification.report.page import render_report

        write_report(page, render_report(result))
    return dict(result)


@checked
def compare(
    *checkpoints: str | Path | Sequence[str | Path],
    against: str | Path | None = None,
    engine: str | None = None,
    target: str | None = None,
    text: Texts | None = None,
    tokens: int = 4096,
    text_column: str | None = None,
    sequence_length: int | None = None,
    weights_only: bool = False,
    report: str | Path | None = None,
    device: str = "auto",
    stream: bool | None = None,
) -> dict[str, Any]:
    """Measure two or more checkpoints, given one by one or as a list, on the same text, each against its own source."""
    from moeq.comparison.compare import compare_checkpoints
    from moeq.verification.options import MeasureOptions
    from moeq.verification.report.output_file import report_path, write_report

    page = None if report is None else report_path(report)
    models = [model for given in checkpoints for model in ([given] if isinstance(given, str | Path) else given)]
    options = MeasureOptions(
        against=against,
        engine=engine,
        target=target,
        text=text,
        tokens=tokens,
        text_column=text_column,
        sequence_length=sequence_length,
        weights_only=weights_only,
        device=device,
        stream=stream,
    )
    result = compare_checkpoints(models, options)
    if page is not None:
        from moeq.comparison.page import render_comparison

        write_report(page, render_comparison(result))
    return dict(result)


@checked
def selftest(checkpoint: str | Path | None = None, *, revision: str | None = None) -> dict[str, Any]:
    """Check the kernels on this machine's GPU: every scheme, or the layers of `checkpoint`."""
    from moeq.checkpoint.reader import Checkpoint
    from moeq.verification import selftest

    return selftest.selftest(None if checkpoint is None else Checkpoint.open(checkpoint, revision))


@checked
def tune(
    checkpoint: str | Path,
    *,
    tp: int | None = None,
    ep: int = 1,
    tokens: Sequence[int] = (),
    seconds: float = 300,
    revision: str | None = None,
) -> dict[str, Any]:
    """Search the Triton kernels' tiles for a checkpoint on this machine's GPU, and store those that are faster."""
    from moeq.tuning.options import TuneOptions, tuning_device

    options = TuneOptions(tp=tp, ep=ep, tokens=tokens, seconds=seconds)
    device = tuning_device()  # before Triton is imported, which a machine with no GPU may lack

    from moeq.tuning.tune import tune_checkpoint

    return dict(tune_checkpoint(checkpoint, revision, options, device))


@checked
def upload(
    checkpoint: str | Path,
    repo: str,
    *,
    private: bool = False,
    public: bool = False,
    include: Sequence[str] = (),
    revision: str | None = None,
    tag: str | None = None,
    create_pr: bool = False,
    card: str | Path | None = None,
    overwrite: bool = False,
    force: bool = False,
    dry_run: bool = False,
) -> dict[str, Any]:
    """Publish a checkpoint and its model card to the Hub repository `repo`. Calling it again resumes."""
    from moeq.publish import upload

    return upload.upload(
        checkpoint,
        repo,
        private=private,
        public=public,
        include=include,
        revision=revision,
        tag=tag,
        create_pr=create_pr,
        card=card,
        overwrite=overwrite,
        force=force,
        dry_run=dry_run,
    )
