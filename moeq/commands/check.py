"""The commands that measure accuracy: `verify` and `compare`."""

from typing import Annotated

import typer

from moeq import api
from moeq.commands.flags import (
    Against,
    AsJson,
    Checkpoint,
    Device,
    Report,
    Revision,
    SequenceLength,
    ServingEngine,
    ServingTarget,
    Stream,
    TextColumn,
    Texts,
    Tokens,
    WeightsOnly,
    option,
    switch,
)
from moeq.console import show
from moeq.display.comparison import comparison_text
from moeq.display.verification import verification_text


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
        str | None, option("Take the gates from this recipe, not the checkpoint's own.", "RECIPE")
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
    show(result, verification_text, as_json)
    if not result["passed"]:
        raise typer.Exit(1)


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
    """Rank checkpoints by their loss on one text. Each is measured against its own source."""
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
    show(result, comparison_text, as_json)
