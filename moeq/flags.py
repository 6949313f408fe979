"""The flags that several commands share, and how a command's flags are declared and parsed."""

from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from moeq.errors import InvalidArgument
from moeq.listing import names_in

UsageError: Any = typer.BadParameter.__base__
"""The class of all the parser's errors, which lies in click or in typer's own copy of it."""


class Command(TyperCommand):
    """A command whose parser's errors are moeq's own, and which takes no second value in place of a flag's first."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            _, _, given = self.make_parser(ctx).parse_args(list(args))
            for flag, times in Counter(given).items():
                takes_one_value = isinstance(flag, TyperOption) and not (flag.is_flag or flag.multiple)
                if takes_one_value and times > 1 and not ctx.resilient_parsing:
                    raise InvalidArgument(f"{flag.opts[0]} is given {times} times, and takes one value. Give it once.")
            return super().parse_args(ctx, args)
        except UsageError as error:
            raise InvalidArgument(f"{error.format_message().rstrip('.')}. See `{ctx.command_path} --help`.") from None


def completing(choices: Iterable[str] | str) -> Callable[[str], list[str]]:
    """A string names one of the tables that `moeq list` shows, which is loaded only when Tab is pressed."""

    def complete(incomplete: str) -> list[str]:
        return [
            name for name in (names_in(choices) if isinstance(choices, str) else choices) if name.startswith(incomplete)
        ]

    return complete


def option(help: str, metavar: str, choices: Iterable[str] | str | None = None) -> Any:
    return typer.Option(help=help, metavar=metavar, autocompletion=completing(choices) if choices else None)


def switch(name: str, help: str) -> Any:
    return typer.Option(name, help=help)


Model = Annotated[str, typer.Argument(help="A folder, or a Hub id.", metavar="MODEL")]
Checkpoint = Annotated[str, typer.Argument(help="A folder, or a Hub id.", metavar="CKPT")]
Revision = Annotated[str | None, option("A branch, tag or commit of the Hub model.", "REV")]
Target = Annotated[str | None, option("The hardware. Alone, it makes the output kernel-ready.", "T", "targets")]
Engine = Annotated[str | None, option("Write the format that this serving engine loads.", "E", "engines")]
Format = Annotated[str | None, option("Write this format, whatever engines make of it.", "F", "formats")]
TensorParallel = Annotated[int | None, option("The tensor-parallel size that it will be served at.", "N")]
KVCache = Annotated[
    str | None, option("Calibrate an FP8 KV cache's scales, or drop the source's.", "fp8|none", ("fp8", "none"))
]
NoKVCache = Annotated[str | None, option("Drop the source's quantized KV cache, with its scales.", "none", ("none",))]
ShardSize = Annotated[str | None, option("Such as 5GB (the default) or 500MiB.", "SIZE")]
Device = Annotated[str, option("auto, cpu or cuda.", "D", ("auto", "cpu", "cuda"))]
Stream = Annotated[bool | None, typer.Option(help="Read a Hub source without keeping it. On if it would not fit.")]
DryRun = Annotated[bool, switch("--dry-run", "Check everything that can be checked, and write nothing.")]
Overwrite = Annotated[bool, switch("--overwrite", "Replace the files of an earlier moeq output, and keep the rest.")]
Distributed = Annotated[bool | None, typer.Option(help="Share the job among all ranks. On when torchrun starts moeq.")]
AsJson = Annotated[bool, switch("--json", "Print the result as JSON.")]
Texts = Annotated[
    list[Path] | None,
    option("A text, JSON, CSV or Parquet file, a Hub dataset or `default`. Repeat it for more.", "TEXT"),
]
TextColumn = Annotated[str | None, option("Read only this column of a text's records.", "NAME")]
SequenceLength = Annotated[int | None, option("The tokens in a window of a text; 512 by default.", "N")]
Tokens = Annotated[int, option("How much of each text to use.", "N")]
Against = Annotated[
    str | None, option("The source, with any @REVISION. By default, the one in the record or the card.", "MODEL")
]
ServingEngine = Annotated[
    str | None, option("Round as this engine does. By default, the one that the checkpoint was made for.", "E")
]
ServingTarget = Annotated[
    str | None, option("The target or chip that the engine runs on. By default, the checkpoint's own.", "T")
]
WeightsOnly = Annotated[bool, switch("--weights-only", "Leave activations unquantized on the text.")]
Report = Annotated[str | None, option("Write a self-contained HTML report.", "FILE.html")]
