"""Every file of an upload, gathered from a checkpoint that is only read."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path

from moeq.checkpoint.documents import Json, json_bytes, read_json
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.record import ACCURACY, RECIPE, RECORD, Record
from moeq.checkpoint.shards import INDEX, side_files
from moeq.errors import MoeqError
from moeq.pipeline.inspection import describe_checkpoint
from moeq.pipeline.recipe import recipe_yaml
from moeq.publish.card import CARD, FIGURES, inherited_fields, model_card
from moeq.publish.scrub import known_paths, public_config, public_record, public_text, without_leaks

log = logging.getLogger("moeq")

# The repository's own .gitattributes says which of its files are large, and the Hub keeps it up to date.
NOT_COPIED = (CARD.lower(), RECORD, RECIPE, ACCURACY, ".gitattributes")


@dataclass(frozen=True)
class Parcel:
    shards: dict[str, Path]
    small_files: dict[str, Path | bytes]
    card: str
    message: str

    @property
    def sizes(self) -> dict[str, int]:
        files = sorted({**self.shards, **self.small_files}.items())
        return {name: len(file) if isinstance(file, bytes) else file.stat().st_size for name, file in files}


def make_parcel(checkpoint: Checkpoint, record: Record, repo: str) -> Parcel:
    folder, public = checkpoint.folder, public_record(record)
    files: dict[str, Path | bytes] = {}
    for name in side_files(folder):
        if name.lower() not in NOT_COPIED:
            is_config = name.endswith("config.json")
            files[name] = public_config(folder / name, public.source) if is_config else folder / name
    measured = _measured(folder, record)
    files = without_leaks(files, known_paths(folder, record, measured))
    if (folder / INDEX).exists():
        files[INDEX] = folder / INDEX
    if measured:
        measured["text"] = public_text(measured["text"])
        files[ACCURACY] = json_bytes(measured)
        if not measured["passed"]:
            log.warning("This checkpoint failed its last `moeq verify`, and the model card will say so.")
    inherited = inherited_fields(folder)
    if "license" not in inherited:
        log.warning("The model card will name no licence: there is no `license` at the top of %s.", folder / CARD)
    card = model_card(repo, public, describe_checkpoint(checkpoint), inherited, measured)
    files |= {RECORD: public.to_bytes(), RECIPE: recipe_yaml(public.recipe), CARD: card.encode()}
    shards = {name: folder / name for name in checkpoint.shards}
    return Parcel(shards, files, card, f"Upload {record.scheme} experts, written by moeq {record.moeq_version}")


def _measured(folder: Path, record: Record) -> Json:
    """What the last full verify found, if it was of these very shards. A figure that is not finite is None."""
    path = folder / ACCURACY
    if not path.exists():
        return {}
    saved = read_json(path)
    if saved.get("crc32") != record.shards:
        log.warning("Ignoring %s: it was measured on other shards. Run `moeq verify` again.", path)
        return {}
    figures = {key: saved[key] for key in FIGURES if key in saved}
    are_numbers = all(figure is None or type(figure) in (int, float) for figure in figures.values())
    if not (figures and are_numbers and type(saved.get("passed")) is bool and type(saved.get("tokens")) is int):
        raise MoeqError(f"{path} is not as `moeq verify` wrote it. Run that again, or delete the file.")
    figures = {key: None if figure is None or not math.isfinite(figure) else figure for key, figure in figures.items()}
    return {key: saved.get(key) for key in ("crc32", "passed", "text", "tokens", "weights_only")} | figures
