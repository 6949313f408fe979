"""The command line: its commands with an example of each, and how an error ends the process."""

import sys
from collections.abc import Callable
from typing import Annotated

import typer

from moeq.commands import check, look, publish, run, write
from moeq.commands.parser import Command
from moeq.console import fail, set_up_streams
from moeq.errors import MoeqError, OutOfMemory, RunError, is_out_of_memory
from moeq.version import __version__

COMMANDS: dict[str, tuple[Callable[..., None], list[str]]] = {
    "plan": (
        look.plan,
        ["Qwen/Qwen3-30B-A3B --gpu h100", "Qwen/Qwen3-30B-A3B --gpu a100 --gpu mi300x --gpus 2 --context 8192"],
    ),
    "inspect": (look.inspect, ["Qwen/Qwen3-30B-A3B"]),
    "quantize": (
        write.quantize,
        [
            "Qwen/Qwen3-30B-A3B --scheme fp8 --engine vllm -o out",
            "Qwen/Qwen3-30B-A3B --scheme mxfp4 --target mi355 --tp 2",
            "Qwen/Qwen3-30B-A3B --scheme w4a16 --calibration default",
        ],
    ),
    "convert": (write.convert, ["out -o out-atom --engine atom --target mi300"]),
    "verify": (check.verify, ["out --quick", "out --text chats.jsonl --max-kl 0.05 --report out.html"]),
    "compare": (check.compare, ["out Qwen3-30B-A3B-w4a16 --text chats.jsonl"]),
    "generate": (run.generate, ['out "Why is the sky blue?" --max-new-tokens 32']),
    "upload": (publish.upload, ["out team/Qwen3-30B-A3B-FP8 --private"]),
    "selftest": (run.selftest, ["out"]),
    "tune": (run.tune, ["out --tp 2 --seconds 600"]),
    "list": (look.list_table, ["schemes"]),
}
"""Each command's function, and the arguments of the examples in its help."""

OUT_OF_MEMORY = (
    "Out of memory. Free some, set MOEQ_THREADS=1, or use fewer tokens of text; "
    "an unfinished quantize or convert will resume."
)

app = typer.Typer(
    help="Quantize the experts of a mixture-of-experts checkpoint, for any vendor, and prove the result.",
    epilog="Exit 0: done. Exit 1: a check or the run failed. Exit 2: the input or the flags were refused.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

for name, (function, examples) in COMMANDS.items():
    app.command(name, cls=Command, epilog="\n".join(f"moeq {name} {example}" for example in examples))(function)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"moeq {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    pass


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
