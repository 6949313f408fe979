"""The commands that write a checkpoint: `quantize` and `convert`."""

import logging
import os
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import typer

from moeq import api
from moeq.commands.flags import (
    AsJson,
    Checkpoint,
    Device,
    Distributed,
    DryRun,
    Engine,
    Format,
    KVCache,
    Model,
    NoKVCache,
    Overwrite,
    Revision,
    SequenceLength,
    ShardSize,
    Stream,
    Target,
    TensorParallel,
    TextColumn,
    Texts,
    option,
)
from moeq.console import show, started_by_torchrun
from moeq.display.checkpoint import summary_text


def quantize(
    model: Model,
    scheme: Annotated[str | None, option("How the experts are quantized. See `moeq list schemes`.", "SCHEME")] = None,
    output: Annotated[
        str | None, typer.Option("--output", "-o", help="By default ./<model>-<scheme>[-<target>].", metavar="OUT")
    ] = None,
    target: Target = None,
    engine: Engine = None,
    format: Format = None,
    tp: TensorParallel = None,
    group_size: Annotated[int | None, option("Weights per scale: 16, 32, 64, 128, 256, or 0 for a row.", "G")] = None,
    method: Annotated[
        str | None, option("How to round. By default nearest, or gptq with --calibration.", "METHOD")
    ] = None,
    calibration: Texts = None,
    calibration_tokens: Annotated[
        int | None, option("Use only the first N tokens of those texts, in all.", "N")
    ] = None,
    text_column: TextColumn = None,
    sequence_length: SequenceLength = None,
    smooth: Annotated[
        bool | None,
        typer.Option(help="Rescale and sort channels before rounding. On in a calibrated run where it helps."),
    ] = None,
    static_activations: Annotated[bool | None, typer.Option(help="Calibrate and store activation scales.")] = None,
    shared_experts: Annotated[bool | None, typer.Option(help="Quantize the shared experts too.")] = None,
    dense: Annotated[
        str | None, option("Quantize attention, dense MLPs and shared experts too, in this scheme.", "SCHEME")
    ] = None,
    kv_cache: KVCache = None,
    bits: Annotated[float | None, option("Mix schemes by layer, to this mean of bits per weight.", "B")] = None,
    recipe: Annotated[str | None, option("A built-in recipe, or a YAML file. Flags override it.", "RECIPE")] = None,
    max_shard_size: ShardSize = None,
    device: Device = "auto",
    revision: Revision = None,
    stream: Stream = None,
    dry_run: DryRun = False,
    overwrite: Overwrite = False,
    distributed: Distributed = None,
    as_json: AsJson = False,
) -> None:
    """Quantize a model's experts. If it is cut short, the same command resumes."""
    job = partial(
        api.quantize,
        model,
        output,
        scheme=scheme,
        target=target,
        engine=engine,
        format=format,
        tp=tp,
        group_size=group_size,
        method=method,
        calibration=calibration or None,
        calibration_tokens=calibration_tokens,
        text_column=text_column,
        sequence_length=sequence_length,
        smooth=smooth,
        static_activations=static_activations,
        shared_experts=shared_experts,
        dense=dense,
        kv_cache=kv_cache,
        bits=bits,
        recipe=recipe,
        max_shard_size=max_shard_size,
        device=device,
        revision=revision,
        stream=stream,
        dry_run=dry_run,
        overwrite=overwrite,
    )
    _write(job, distributed, as_json)


def convert(
    checkpoint: Checkpoint,
    output: Annotated[str, typer.Option("--output", "-o", help="The new folder.", metavar="OUT")],
    target: Target = None,
    engine: Engine = None,
    format: Format = None,
    tp: TensorParallel = None,
    kv_cache: NoKVCache = None,
    max_shard_size: ShardSize = None,
    revision: Revision = None,
    stream: Stream = None,
    dry_run: DryRun = False,
    overwrite: Overwrite = False,
    distributed: Distributed = None,
    as_json: AsJson = False,
) -> None:
    """Change a checkpoint's layout or format, without rounding again."""
    job = partial(
        api.convert,
        checkpoint,
        output,
        target=target,
        engine=engine,
        format=format,
        tp=tp,
        kv_cache=kv_cache,
        max_shard_size=max_shard_size,
        revision=revision,
        stream=stream,
        dry_run=dry_run,
        overwrite=overwrite,
    )
    _write(job, distributed, as_json)


def _write(job: Callable[..., Any], distributed: bool | None, as_json: bool) -> None:
    """Run a quantize or convert job, and print its summary on the first rank alone."""
    if distributed is None:
        distributed = started_by_torchrun()
    if distributed and os.environ.get("RANK", "0") != "0":
        logging.getLogger("moeq").setLevel(logging.ERROR)
        job(distributed=True)
    else:
        show(job(distributed=distributed), summary_text, as_json)
