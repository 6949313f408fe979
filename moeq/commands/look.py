"""The commands that only look things up: `inspect`, `plan` and `list`."""

from typing import Annotated

import typer

from moeq import api
from moeq.commands.flags import AsJson, Model, Revision, completing, option
from moeq.console import show
from moeq.display.checkpoint import inspection_text
from moeq.display.plan import plan_text
from moeq.display.text import table
from moeq.listing import list_rows


def inspect(model: Model, revision: Revision = None, as_json: AsJson = False) -> None:
    """Show a model's experts and sizes, from its headers alone."""
    show(api.inspect(model, revision=revision), inspection_text, as_json)


def plan(
    model: Model,
    gpu: Annotated[list[str], option("The GPU to serve on. Repeat it for one checkpoint that serves on all.", "GPU")],
    gpus: Annotated[int, option("How many of them you have.", "N")] = 1,
    engine: Annotated[str | None, option("By default vllm, or vllm-ascend on Ascend.", "ENGINE")] = None,
    context: Annotated[
        int | None, option("Tokens that the KV cache must hold. By default 32768, or the model's limit.", "N")
    ] = None,
    revision: Revision = None,
    as_json: AsJson = False,
) -> None:
    """Say what to run for a model and your GPUs. It reads only headers."""
    result = api.plan(model, gpu=gpu, gpus=gpus, engine=engine, context=context, revision=revision)
    show(result, plan_text, as_json)


def list_table(
    what: Annotated[str, typer.Argument(help="What to list.", metavar="TABLE", autocompletion=completing("TABLE"))],
    as_json: AsJson = False,
) -> None:
    """Show the schemes, targets, engines, families or recipes."""
    show(list_rows(what), table, as_json)
