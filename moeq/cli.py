"""The command line: it parses, calls one function, and prints."""

import json
import logging
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import typer

from moeq import api
from moeq.console import fail, printable, set_up_streams, started_by_torchrun
from moeq.display.checkpoint import inspection_text, summary_text
from moeq.display.comparison import comparison_text
from moeq.display.selftest import selftest_text
from moeq.display.text import table
from moeq.display.tuning import tuning_text
from moeq.display.upload import upload_text
from moeq.display.verification import verification_text
from moeq.errors import MoeqError, OutOfMemory, RunError, is_out_of_memory
from moeq.flags import (
    Against,
    AsJson,
    Checkpoint,
    Command,
    Device,
    Distributed,
    DryRun,
    Engine,
    Format,
    KVCache,
    Model,
    NoKVCache,
    Overwrite,
    Report,
    Revision,
    SequenceLength,
    ServingEngine,
    ServingTarget,
    ShardSize,
    Stream,
    Target,
    TensorParallel,
    TextColumn,
    Texts,
    Tokens,
    WeightsOnly,
    completing,
    option,
    switch,
)
from moeq.formats.schemes import SCHEMES
from moeq.listing import LISTS, list_rows
from moeq.version import __version__

app = typer.Typer(
    help="Quantize the experts of a mixture-of-experts checkpoint, for any vendor, and prove the result.",
    epilog="Exit 0: done. Exit 1: a check or the run failed. Exit 2: the input or the flags were refused.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

OUT_OF_MEMORY = (
    "Out of memory. Free some, set MOEQ_THREADS=1, or use fewer tokens of text; "
    "an unfinished quantize or convert will resume."
)


def _show(result: Any, view: Callable[[Any], str], as_json: bool) -> None:
    print(json.dumps(result, indent=2) if as_json else printable(view(result)))


def _write(job: Callable[..., Any], distributed: bool | None, as_json: bool) -> None:
    """Run a quantize or convert job, and print its summary on the first rank alone."""
    if distributed is None:
        distributed = started_by_torchrun()
    if distributed and os.environ.get("RANK", "0") != "0":
        logging.getLogger("moeq").setLevel(logging.ERROR)
        job(distributed=True)
    else:
        _show(job(distributed=distributed), summary_text, as_json)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"moeq {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    pass


@app.command(cls=Command)
def inspect(model: Model, revision: Revision = None, as_json: AsJson = False) -> None:
    """Show a model's experts and sizes, from its headers alone."""
    _show(api.inspect(model, revision=revision), inspection_text, as_json)


@app.command(cls=Command)
def quantize(
    model: Model,
    scheme: Annotated[str | None, option("See `moeq list schemes`.", "S", SCHEMES)] = None,
    output: Annotated[
        str | None, typer.Option("--output", "-o", help="By default ./<model>-<scheme>[-<target>].", metavar="OUT")
    ] = None,
    target: Target = None,
    engine: Engine = None,
    format: Format = None,
    tp: TensorParallel = None,
    group_size: Annotated[int | None, option("Weights per integer scale, or 0 for one per row.", "G")] = None,
    method: Annotated[
        str | None,
        option("nearest, search or gptq. With --calibration it is gptq.", "M", ("nearest", "search", "gptq")),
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
        str | None, option("Quantize attention, dense MLPs and shared experts too, in this scheme.", "S", SCHEMES)
    ] = None,
    kv_cache: KVCache = None,
    bits: Annotated[float | None, option("Mix schemes by layer, to this mean of bits per weight.", "B")] = None,
    recipe: Annotated[str | None, option("A YAML file, or see `moeq list recipes`.", "NAME|FILE", "recipes")] = None,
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


@app.command(cls=Command)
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
    """Move a checkpoint to another layout or format, without rounding again."""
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


@app.command(cls=Command)
def verify(
    checkpoint: Checkpoint,
    against: Against = None,
    engine: ServingEngine = None,
    target: ServingTarget = None,
    quick: Annotated[bool, switch("--quick", "Check every tensor and expert, but do not run the whole model.")] = False,
    text: Texts = None,
    tokens: Tokens = 4096,
    text_column: TextColumn = None,
    sequence_length: SequenceLength = None,
    max_kl: Annotated[float | None, option("Fail if the mean KL from the source is above this.", "X")] = None,
    max_kl_p99: Annotated[float | None, option("Fail if the 99th percentile of KL is above this.", "X")] = None,
    min_top1: Annotated[float | None, option("Fail if top-1 agreement is below this share, such as 0.95.", "X")] = None,
    baseline: Annotated[
        str | None, option("Fail if KL is above this checkpoint's, beyond the noise.", "CKPT|none")
    ] = None,
    recipe: Annotated[
        str | None, option("Take the gates from this recipe, not the checkpoint's own.", "NAME|FILE", "recipes")
    ] = None,
    weights_only: WeightsOnly = False,
    tp: Annotated[int, option("Also run each layer on this many tensor-parallel ranks.", "N")] = 1,
    ep: Annotated[int, option("Also run each layer on this many expert-parallel ranks.", "N")] = 1,
    report: Report = None,
    device: Device = "auto",
    revision: Revision = None,
    stream: Stream = None,
    as_json: AsJson = False,
) -> None:
    """Check a checkpoint's files against its source."""
    result = api.verify(
        checkpoint,
        against=against,
        engine=engine,
        target=target,
        quick=quick,
        text=text or None,
        tokens=tokens,
        text_column=text_column,
        sequence_length=sequence_length,
        max_kl=max_kl,
        max_kl_p99=max_kl_p99,
        min_top1=min_top1,
        baseline=baseline,
        recipe=recipe,
        weights_only=weights_only,
        tp=tp,
        ep=ep,
        report=report,
        device=device,
        revision=revision,
        stream=stream,
    )
    _show(result, verification_text, as_json)
    if not result["passed"]:
        raise typer.Exit(1)


@app.command(cls=Command)
def compare(
    checkpoints: Annotated[
        list[str], typer.Argument(help="Folders, or Hub ids with any @REVISION.", metavar="CKPT...")
    ],
    against: Against = None,
    engine: ServingEngine = None,
    target: ServingTarget = None,
    text: Texts = None,
    tokens: Tokens = 4096,
    text_column: TextColumn = None,
    sequence_length: SequenceLength = None,
    weights_only: WeightsOnly = False,
    report: Report = None,
    device: Device = "auto",
    stream: Stream = None,
    as_json: AsJson = False,
) -> None:
    """Rank checkpoints by their loss on the same text, each against its own source."""
    result = api.compare(
        checkpoints,
        against=against,
        engine=engine,
        target=target,
        text=text or None,
        tokens=tokens,
        text_column=text_column,
        sequence_length=sequence_length,
        weights_only=weights_only,
        report=report,
        device=device,
        stream=stream,
    )
    _show(result, comparison_text, as_json)


@app.command(cls=Command)
def selftest(
    checkpoint: Annotated[
        str | None, typer.Argument(help="A folder, or a Hub id. Without one, every scheme.", metavar="[CKPT]")
    ] = None,
    revision: Revision = None,
    as_json: AsJson = False,
) -> None:
    """Check the kernels on this GPU, and print a report to send us."""
    result = api.selftest(checkpoint, revision=revision)
    _show(result, selftest_text, as_json)
    if not result["passed"]:
        raise typer.Exit(1)


@app.command(cls=Command)
def tune(
    checkpoint: Checkpoint,
    tp: Annotated[int | None, option("The tensor-parallel size. By default, the one that it was cut for.", "N")] = None,
    ep: Annotated[int, option("The expert-parallel size.", "N")] = 1,
    tokens: Annotated[
        list[int] | None, option("A batch size to tune for. Repeat it for more. By default 1, 2, 4 ... 8192.", "N")
    ] = None,
    seconds: Annotated[float, option("Stop searching after this long.", "S")] = 300,
    revision: Revision = None,
    as_json: AsJson = False,
) -> None:
    """Find faster kernel tiles for a checkpoint on this GPU, and store them."""
    result = api.tune(checkpoint, tp=tp, ep=ep, tokens=tokens or (), seconds=seconds, revision=revision)
    _show(result, tuning_text, as_json)


@app.command(cls=Command)
def generate(
    checkpoint: Checkpoint,
    prompt: Annotated[str, typer.Argument(help="It goes through the chat template, if there is one.")],
    max_new_tokens: Annotated[int, typer.Option(help="Stop after this many.", metavar="N", min=1)] = 128,
    device: Device = "auto",
    revision: Revision = None,
) -> None:
    """Answer a prompt greedily, with the experts packed in FusedMoE."""
    from moeq.device import choose_device
    from moeq.integrations.generate import generate

    for piece in generate(checkpoint, prompt, max_new_tokens, choose_device(device), revision):
        print(printable(piece), end="", flush=True)
    print()


@app.command(cls=Command)
def upload(
    checkpoint: Annotated[str, typer.Argument(help="A folder that moeq wrote.", metavar="CKPT")],
    repo: Annotated[str, typer.Argument(help="owner/name on the Hub.")],
    private: Annotated[bool, switch("--private", "Keep the repository private.")] = False,
    public: Annotated[bool, switch("--public", "Publish it, though its source is private, gated or local.")] = False,
    include: Annotated[list[str] | None, option("Also send the files that match. Repeat it for more.", "GLOB")] = None,
    revision: Annotated[str | None, option("Commit to this branch, which is made if need be.", "BRANCH")] = None,
    tag: Annotated[str | None, option("Give the commit this tag.", "NAME")] = None,
    create_pr: Annotated[bool, switch("--create-pr", "Open a pull request with the commit.")] = False,
    card: Annotated[str | None, option("Your own model card, which moeq's figures go into.", "FILE")] = None,
    overwrite: Annotated[bool, switch("--overwrite", "Replace weights or a card that are not moeq's.")] = False,
    force: Annotated[bool, switch("--force", "Upload it, though it failed its last verify.")] = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Publish a checkpoint to the Hub, with a model card."""
    result = api.upload(
        checkpoint,
        repo,
        private=private,
        public=public,
        include=include or (),
        revision=revision,
        tag=tag,
        create_pr=create_pr,
        card=card,
        overwrite=overwrite,
        force=force,
        dry_run=dry_run,
    )
    _show(result, upload_text, as_json)


@app.command("list", cls=Command)
def list_table(
    what: Annotated[str, typer.Argument(metavar="|".join(LISTS), autocompletion=completing(LISTS))],
    as_json: AsJson = False,
) -> None:
    """Show the schemes, targets, engines, families or recipes."""
    _show(list_rows(what), table, as_json)


def main() -> None:
    set_up_streams()
    as_json = "--json" in sys.argv  # the parser may fail before it comes to that flag
    try:
        app(prog_name="moeq")
    except MoeqError as error:
        fail(error, as_json)
    except Exception as error:
        if is_out_of_memory(error):
            fail(OutOfMemory(OUT_OF_MEMORY), as_json)
        if isinstance(error, OSError):
            fail(RunError(f"{error.filename or 'The system reported'}: {error.strerror or error}."), as_json)
        raise
