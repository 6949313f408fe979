"""The commands that run the kernels on this machine: `selftest`, `tune` and `generate`."""

from typing import Annotated

import typer

from moeq import api
from moeq.commands.flags import AsJson, Checkpoint, Device, Revision, option
from moeq.console import printable, show
from moeq.display.selftest import selftest_text
from moeq.display.tuning import tuning_text


def selftest(
    checkpoint: Annotated[
        str | None, typer.Argument(help="A folder, or a Hub id. Without one, every scheme.", metavar="[CKPT]")
    ] = None,
    revision: Revision = None,
    as_json: AsJson = False,
) -> None:
    """Check the kernels on this GPU, and print a report to send us."""
    result = api.selftest(checkpoint, revision=revision)
    show(result, selftest_text, as_json)
    if not result["passed"]:
        raise typer.Exit(1)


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
    """Find and store faster kernel tiles for a checkpoint on this GPU."""
    result = api.tune(checkpoint, tp=tp, ep=ep, tokens=tokens or (), seconds=seconds, revision=revision)
    show(result, tuning_text, as_json)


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
