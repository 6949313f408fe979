"""The model that a checkpoint is compared with: the one given, the one in its record, or its card's base model."""

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from moeq.checkpoint.documents import read_bytes
from moeq.checkpoint.free_space import require_space
from moeq.checkpoint.hub_cache import cached_origin
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.record import RECORD, Record
from moeq.checkpoint.streaming import choose_streaming, download_need
from moeq.errors import MoeqError
from moeq.pipeline.provenance import changed_inputs

log = logging.getLogger("moeq")

CARD = "README.md"
LARGEST_CARD_BYTES = 1_000_000
GIVE_AGAINST = "Give --against MODEL to compare values."


@dataclass(frozen=True)
class Source:
    """What a checkpoint is compared with, and how far that can be trusted to be the model that it was made from."""

    model: Checkpoint | None = None
    named_by: Literal["flag", "record", "card"] = "record"
    is_recorded: bool = False
    """Whether `model` is the one that moeq.json names, and has not changed since."""
    has_same_codes: bool = False
    """Whether `model` is only what `convert` read. That shows the conversion to be right, and nothing of the loss."""
    changes: list[str] = field(default_factory=list)
    """A message if the recorded source has changed since the checkpoint was made from it."""
    notes: list[str] = field(default_factory=list)

    @property
    def original(self) -> Checkpoint | None:
        """The model from which the loss can be measured, if there is one."""
        return None if self.has_same_codes else self.model

    @property
    def is_quantized(self) -> bool:
        """Whether the model's experts have been rounded. An output of moeq may hold rounded values as bf16."""
        return self.model is not None and (_is_quantized(self.model) or (self.model.folder / RECORD).exists())


def was_rounded_by_moeq(record: Record | None) -> bool:
    """Return whether moeq made a checkpoint's codes. Another tool's stay that tool's through any `convert`."""
    return record is not None and record.method != "unknown"


def open_source(checkpoint: Checkpoint, record: Record | None, against: str | Path | None) -> Source:
    """Open the model to compare with, and read no weights. Only one that `against` names must be there."""
    if against is not None:
        pinned = record.revision if record is not None and str(against) == record.source else None
        model = Checkpoint.open(against, pinned, weights=False)
        if identity(model) == identity(checkpoint):
            return Source(notes=["--against names the checkpoint itself, which is never its own source."])
        return _held_to_record(model, "flag", record)
    if record is not None and was_rounded_by_moeq(record):
        return _from_record(record)
    from_card = _from_card(checkpoint)
    if record is None or from_card.model is not None:
        return from_card
    converted = _from_record(record)
    if converted.model is None:
        return converted
    note = f"It was converted from {converted.model.location.name}, which has the same codes, and so is no source."
    return Source(converted.model, "record", converted.is_recorded, True, converted.changes, [note, *from_card.notes])


def identity(model: Checkpoint) -> tuple[str, str | None]:
    """Return what identifies a model, the same for a Hub id and for its folder in the Hub cache."""
    return _origin(model.location.model, model.location.revision)


def fetch_weights(checkpoint: Checkpoint, source: Checkpoint | None, stream: bool | None) -> None:
    """Download what is on the Hub, once it is known to fit. Only the source's shards can be streamed instead."""
    need = download_need(checkpoint, "the checkpoint")
    require_space([need])
    if source is not None:
        source.fetch(shards=not choose_streaming(source, stream, [need]))
    checkpoint.fetch()


def _from_record(record: Record) -> Source:
    if not record.source:
        return _not_at_hand("It was a local folder, whose path was not published.")
    try:
        model = Checkpoint.open(record.source, record.revision, weights=False)
    except MoeqError as error:
        return _not_at_hand(str(error))
    return _held_to_record(model, "record", record)


def _held_to_record(model: Checkpoint, named_by: Literal["flag", "record"], record: Record | None) -> Source:
    if record is None:
        return Source(model, named_by)
    of_model = changed_inputs(replace(record, recipe={}), model)  # with no recipe, it names no text
    if identity(model) != _origin(record.source, record.revision):
        return Source(model, named_by, notes=of_model)
    return Source(model, named_by, is_recorded=not of_model, changes=of_model)


def _from_card(checkpoint: Checkpoint) -> Source:
    """Open the card's base model. A release that is quantized from the start names the model that it was tuned from."""
    name = _base_model(checkpoint.folder / CARD) if _is_quantized(checkpoint) else None
    if name is None:
        return _not_at_hand("No model card names one base model that it was quantized from.")
    try:
        model = Checkpoint.open(f"hf://{name}", weights=False)  # a card must not lead to a folder of this machine
    except MoeqError as error:
        return _not_at_hand(f"The card's base model is {name}. {error}")
    if _is_quantized(model):
        return _not_at_hand(f"The card's base model, {name}, is quantized too, and so may be another model.")
    log.info("Comparing with %s, the base model in the card.", name)
    note = (
        f"The source is the card's base model, at commit {model.location.revision}. If that is wrong, give --against."
    )
    return Source(model, "card", notes=[note])


def _base_model(card: Path) -> str | None:
    """Return the one model that a card says it comes from, unless it says that it was tuned or merged."""
    import yaml
    from huggingface_hub import ModelCard

    try:
        text = read_bytes(card, LARGEST_CARD_BYTES).decode("utf-8-sig", "replace")
        fields = ModelCard(text, ignore_metadata_errors=True).data.to_dict() if text.lstrip().startswith("---") else {}
    except (MoeqError, yaml.YAMLError, ValueError, TypeError, AttributeError, RecursionError):
        return None
    match fields.get("base_model"), fields.get("base_model_relation", "quantized"):
        case (str(name) | [str(name)], "quantized"):
            return name
    return None


def _not_at_hand(reason: str) -> Source:
    return Source(notes=[f"The source is not at hand. {reason} {GIVE_AGAINST}"])


def _is_quantized(model: Checkpoint) -> bool:
    return any(layer.is_quantized for layer in model.layers)


def _origin(model: str, revision: str | None) -> tuple[str, str | None]:
    return cached_origin(model) or (model, revision)
