"""The flags that several commands share, and how a flag is declared."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from moeq.commands.values import VALUES


def completing(metavar: str) -> Callable[[str], list[str]]:
    """Return the function that completes a value of `metavar`, whose table is loaded only when Tab is pressed."""

    def complete(incomplete: str) -> list[str]:
        return [name for name in VALUES[metavar]() if name.startswith(incomplete)]

    return complete


def option(help: str, metavar: str) -> Any:
    """Declare a flag that takes a value. If `metavar` is a key of `VALUES`, the help lists its values."""
    return typer.Option(help=help, metavar=metavar, autocompletion=completing(metavar) if metavar in VALUES else None)


def switch(name: str, help: str) -> Any:
    return typer.Option(name, help=help)


Model = Annotated[str, typer.Argument(help="A folder, or a Hub id.", metavar="MODEL")]
Checkpoint = Annotated[str, typer.Argument(help="A folder, or a Hub id.", metavar="CKPT")]
Revision = Annotated[str | None, option("A branch, tag or commit of the Hub model.", "REV")]
Target = Annotated[str | None, option("The hardware. Alone, it makes the output kernel-ready.", "TARGET")]
Engine = Annotated[str | None, option("Write the format that this serving engine loads.", "ENGINE")]
Format = Annotated[str | None, option("Write this format, whatever engines make of it.", "FORMAT")]
TensorParallel = Annotated[int | None, option("The tensor-parallel size that it will be served at.", "N")]
KVCache = Annotated[str | None, option("Calibrate an FP8 KV cache's scales, or drop the source's.", "CACHE")]
NoKVCache = Annotated[str | None, option("Drop the source's quantized KV cache, with its scales.", "none")]
ShardSize = Annotated[str | None, option("Such as 5GB (the default) or 500MiB.", "SIZE")]
Device = Annotated[str, option("Where to compute.", "DEVICE")]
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
    str | None, option("Round as this engine does. By default, the one that the checkpoint was made for.", "ENGINE")
]
ServingTarget = Annotated[
    str | None, option("The target or chip that the engine runs on. By default, the checkpoint's own.", "TARGET")
]
WeightsOnly = Annotated[bool, switch("--weights-only", "Leave activations unquantized on the text.")]
Report = Annotated[str | None, option("Write a self-contained HTML report.", "FILE.html")]
