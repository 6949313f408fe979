"""The command that publishes a checkpoint: `upload`."""

from typing import Annotated

import typer

from moeq import api
from moeq.commands.flags import AsJson, DryRun, option, switch
from moeq.console import show
from moeq.display.upload import upload_text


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
    show(result, upload_text, as_json)
