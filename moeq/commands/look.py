"""The commands that only look things up: `inspect` and `list`."""

from typing import Annotated

import typer

from moeq import api
from moeq.commands.flags import AsJson, Model, Revision, completing
from moeq.console import show
from moeq.display.checkpoint import inspection_text
from moeq.display.text import table
from moeq.listing import list_rows


def inspect(model: Model, revision: Revision = None, as_json: AsJson = False) -> None:
    """Show a model's experts and sizes, from its headers alone."""
    show(api.inspect(model, revision=revision), inspection_text, as_json)


def list_table(
    what: Annotated[str, typer.Argument(help="What to list.", metavar="TABLE", autocompletion=completing("TABLE"))],
    as_json: AsJson = False,
) -> None:
    """Show the schemes, targets, engines, families or recipes."""
    show(list_rows(what), table, as_json)
