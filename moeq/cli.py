"""The command line: it parses, calls one function, and prints."""

import json
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from moeq import api
from moeq.console import fail, printable, set_up_streams, started_by_torchrun
from moeq.display.checkpoint import inspection_text, summary_text
from moeq.display.selftest import selftest_text
from moeq.display.text import table
from moeq.display.tuning import tuning_text
from moeq.display.upload import upload_text
from moeq.display.verification import verification_text
from moeq.errors import MoeqError, is_out_of_memory
from moeq.formats.schemes import SCHEMES
from moeq.listing import LISTS, list_rows, names_in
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


def _completing(choices: Iterable[str] | str) -> Callable[[str], list[str]]:
    """A string names one of the tables that `moeq list` shows, which is loaded only when Tab is pressed."""

    def complete(incomplete: str) -> list[str]:
        return [
            name for name in (names_in(choices) if isinstance(choices, str) else choices) if name.startswith(incomplete)
        ]

    return complete


def _option(help: str, metavar: str, choices: Iterable[str] | str | None = None) -> Any:
    return typer.Option(help=help, metavar=metavar, autocompletion=_completing(choices) if choices else None)


def _switch(name: str, help: str) -> Any:
    return typer.Option(name, help=help)


Model = Annotated[str, typer.Argument(help="A folder, or a Hub id.", metavar="MODEL")]
Checkpoint = Annotated[str, typer.Argument(help="A folder, or a Hub id.", metavar="CKPT")]
Revision = Annotated[str | None, _option("A branch, tag or commit of the Hub model.", "REV")]
Target = Annotated[str | None, _option("The hardware. Alone, it makes the output kernel-ready.", "T", "targets")]
Engine = Annotated[str | None, _option("Write the format that this serving engine loads.", "E", "engines")]
Format = Annotated[str | None, _option("Write this format, whatever engines make of it.", "F", "formats")]
TensorParallel = Annotated[int | None, _option("The tensor-parallel size that it will be served at.", "N")]
KVCache = Annotated[
    str | None, _option("Calibrate an FP8 KV cache's scales, or drop the source's.", "fp8|none", ("fp8", "none"))
]
NoKVCache = Annotated[str | None, _option("Drop the source's quantized KV cache, with its scales.", "none", ("none",))]
ShardSize = Annotated[str | None, _option("Such as 5GB (the default) or 500MiB.", "SIZE")]
Device = Annotated[str, _option("auto, cpu or cuda.", "D", ("auto", "cpu", "cuda"))]
Stream = Annotated[bool | None, typer.Option(help="Read a Hub source without keeping it. On if it would not fit.")]
DryRun = Annotated[bool, _switch("--dry-run", "Check everything that can be checked, and write nothing.")]
Overwrite = Annotated[bool, _switch("--overwrite", "Replace the files of an earlier moeq output, and keep the rest.")]
Distributed = Annotated[bool | None, typer.Option(help="Share the job among all ranks. On when torchrun starts moeq.")]
AsJson = Annotated[bool, _switch("--json", "Print the result as JSON.")]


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


class _Command(TyperCommand):
    """A command that refuses a second value for a flag that takes one, where the parser would drop the first."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, times in Counter(given).items():
            takes_one_value = isinstance(option, TyperOption) and not (option.is_flag or option.multiple)
            if takes_one_value and times > 1 and not ctx.resilient_parsing:
                raise MoeqError(f"{option.opts[0]} is given {times} times, and takes one value. Give it once.")
        return super().parse_args(ctx, args)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"moeq {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    pass


@app.command(cls=_Command)
def inspect(model: Model, revision: Revision = None, as_json: AsJson = False) -> None:
    """Show a model's experts and sizes, from its headers alone."""
    _show(api.inspect(model, revision=revision), inspection_text, as_json)


@app.command(cls=_Command)
def quantize(
    model: Model,
    scheme: Annotated[str | None, _option("See `moeq list schemes`.", "S", SCHEMES)] = None,
    output: Annotated[
        str | None, typer.Option("--output", "-o", help="By default ./<model>-<scheme>[-<target>].", metavar="OUT")
    ] = None,
    target: Target = None,
    engine: Engine = None,
    format: Format = None,
    tp: TensorParallel = None,
    group_size: Annotated[int | None, _option("Weights per integer scale, or 0 for one per row.", "G")] = None,
    method: Annotated[
        str | None,
        _option("nearest, search or gptq. With --calibration it is gptq.", "M", ("nearest", "search", "gptq")),
    ] = None,
    calibration: Annotated[
        str | None, _option("A .txt, .jsonl or .json file, one on the Hub, or `default`.", "TEXT")
    ] = None,
    calibration_tokens: Annotated[int | None, _option("Use only the first N tokens of that text.", "N")] = None,
    smooth: Annotated[
        bool | None,
        typer.Option(help="Rescale and sort channels before rounding. On in a calibrated run where it helps."),
    ] = None,
    static_activations: Annotated[bool | None, typer.Option(help="Calibrate and store activation scales.")] = None,
    shared_experts: Annotated[bool | None, typer.Option(help="Quantize the shared experts too.")] = None,
    dense: Annotated[
        str | None, _option("Quantize attention, dense MLPs and shared experts too, in this scheme.", "S", SCHEMES)
    ] = None,
    kv_cache: KVCache = None,
    bits: Annotated[float | None, _option("Mix schemes by layer, to this mean of bits per weight.", "B")] = None,
    recipe: Annotated[str | None, _option("A YAML file, or see `moeq list recipes`.", "NAME|FILE", "recipes")] = None,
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
        calibration=calibration,
        calibration_tokens=calibration_tokens,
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


@app.command(cls=_Command)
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


@app.command(cls=_Command)
def verify(
    checkpoint: Checkpoint,
    against: Annotated[str | None, _option("By default, the source that the checkpoint records.", "MODEL")] = None,
    engine: Annotated[
        str | None, _option("Round as this engine does. By default, the one that the checkpoint was made for.", "E")
    ] = None,
    target: Annotated[
        str | None, _option("The target or chip that the engine runs on. By default, the checkpoint's own.", "T")
    ] = None,
    quick: Annotated[
        bool, _switch("--quick", "Check every tensor and expert, but do not run the whole model.")
    ] = False,
    text: Annotated[str | None, _option("A .txt, .jsonl or .json file, or one on the Hub.", "FILE")] = None,
    tokens: Annotated[int, _option("How much of the text to use.", "N")] = 4096,
    max_kl: Annotated[float | None, _option("Fail if the mean KL from the source is above this.", "X")] = None,
    weights_only: Annotated[bool, _switch("--weights-only", "Leave activations unquantized on the text.")] = False,
    tp: Annotated[int, _option("Also run each layer on this many tensor-parallel ranks.", "N")] = 1,
    ep: Annotated[int, _option("Also run each layer on this many expert-parallel ranks.", "N")] = 1,
    report: Annotated[str | None, _option("Write a self-contained HTML report.", "FILE.html")] = None,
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
        text=text,
        tokens=tokens,
        max_kl=max_kl,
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


@app.command(cls=_Command)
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


@app.command(cls=_Command)
def tune(
    checkpoint: Checkpoint,
    tp: Annotated[
        int | None, _option("The tensor-parallel size. By default, the one that it was cut for.", "N")
    ] = None,
    ep: Annotated[int, _option("The expert-parallel size.", "N")] = 1,
    tokens: Annotated[
        list[int] | None, _option("A batch size to tune for. Repeat it for more. By default 1, 2, 4 ... 8192.", "N")
    ] = None,
    seconds: Annotated[float, _option("Stop searching after this long.", "S")] = 300,
    revision: Revision = None,
    as_json: AsJson = False,
) -> None:
    """Find faster kernel tiles for a checkpoint on this GPU, and store them."""
    result = api.tune(checkpoint, tp=tp, ep=ep, tokens=tokens or (), seconds=seconds, revision=revision)
    _show(result, tuning_text, as_json)


@app.command(cls=_Command)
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


@app.command(cls=_Command)
def upload(
    checkpoint: Annotated[str, typer.Argument(help="A folder that moeq wrote.", metavar="CKPT")],
    repo: Annotated[str, typer.Argument(help="owner/name on the Hub.")],
    private: Annotated[bool, _switch("--private", "Keep the repository private.")] = False,
    public: Annotated[bool, _switch("--public", "Publish it, though its source is private, gated or local.")] = False,
    include: Annotated[list[str] | None, _option("Also send the files that match. Repeat it for more.", "GLOB")] = None,
    revision: Annotated[str | None, _option("Commit to this branch, which is made if need be.", "BRANCH")] = None,
    tag: Annotated[str | None, _option("Give the commit this tag.", "NAME")] = None,
    create_pr: Annotated[bool, _switch("--create-pr", "Open a pull request with the commit.")] = False,
    card: Annotated[str | None, _option("Your own model card, which moeq's figures go into.", "FILE")] = None,
    overwrite: Annotated[bool, _switch("--overwrite", "Replace weights or a card that are not moeq's.")] = False,
    force: Annotated[bool, _switch("--force", "Upload it, though it failed its last verify.")] = False,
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


@app.command("list")
def list_table(
    what: Annotated[str, typer.Argument(metavar="|".join(LISTS), autocompletion=_completing(LISTS))],
    as_json: AsJson = False,
) -> None:
    """Show the schemes, targets, engines, families or recipes."""
    _show(list_rows(what), table, as_json)


def main() -> None:
    set_up_streams()
    try:
        app(prog_name="moeq")
    except MoeqError as error:
        fail(str(error), error.exit_code)
    except Exception as error:
        if is_out_of_memory(error):
            fail(OUT_OF_MEMORY, 1)
        if isinstance(error, OSError):
            fail(f"{error.filename or 'The system reported'}: {error.strerror or error}.", 1)
        raise
