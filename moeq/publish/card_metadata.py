"""The metadata of a model card, and what a quantized model inherits of its source's."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCard

from moeq.checkpoint.documents import read_bytes
from moeq.errors import MoeqError
from moeq.json_types import Json
from moeq.publish.selection import CARD

INHERITED_KEYS = ("license", "license_name", "license_link", "library_name", "pipeline_tag", "language")
"""The fields of the source's card that the new card repeats."""
GATE_PREFIX = "extra_gated_"
"""The start of the card fields that describe a gated repository's access form."""
FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---[ \t]*(?:\n|$)", re.DOTALL)
"""Matches the YAML at the top of a card. `ModelCard` finds it too, but loads it before its size can be checked."""
LARGEST_CARD_BYTES = 10_000_000
LARGEST_METADATA = 200_000
"""The most characters of YAML that the top of a card may hold."""
MOST_ALIASES = 16
DEEPEST_NESTING = 16


def inherited_metadata(folder: Path, sent: Collection[str]) -> Json:
    """Return the fields to repeat from the source's model card in `folder`, such as its licence and access form."""
    path = next((path for path in sorted(folder.iterdir()) if path.name.lower() == CARD.lower()), None)
    fields = read_card(path)[0] if path else {}
    metadata: Json = {}
    for key in INHERITED_KEYS:
        if value := as_text(fields.get(key)):
            metadata[key] = value
    link = str(metadata.get("license_link"))
    if not (link.startswith(("https://", "http://")) or link.removeprefix("./") in sent):
        metadata.pop("license_link", None)
    return metadata | {key: value for key, value in fields.items() if key.startswith(GATE_PREFIX)}


def read_card(path: Path) -> tuple[Json, str]:
    """Return the metadata at the top of a model card, and the text below it."""
    try:
        text = read_bytes(path, LARGEST_CARD_BYTES).decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise MoeqError(f"The model card {path} is not UTF-8. Save it as UTF-8.") from None
    if not (block := FRONT_MATTER.match(text)):
        return {}, text
    try:
        _check_limits(block[1], path)
        fields = ModelCard(f"---\n{block[1]}\n---\n", ignore_metadata_errors=True).data.to_dict()
    except (yaml.YAMLError, ValueError, TypeError, AttributeError) as error:
        raise MoeqError(
            f"The top of the model card {path} is not valid YAML metadata: {' '.join(str(error).split())}. Mend it."
        ) from None
    return {key.lower(): value for key, value in fields.items()}, text[block.end() :]


def _check_limits(block: str, path: Path) -> None:
    """Refuse YAML that would take long to load or to write out. Each alias can double its size."""
    if len(block) > LARGEST_METADATA:
        raise MoeqError(f"The metadata of {path} is over the limit of {LARGEST_METADATA:,} characters. Shorten it.")
    aliases = nesting = 0
    for event in yaml.parse(block, yaml.SafeLoader):
        if isinstance(event, yaml.AliasEvent):
            aliases += 1
        elif isinstance(event, yaml.CollectionStartEvent):
            nesting += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            nesting -= 1
        if aliases > MOST_ALIASES:
            raise MoeqError(f"The metadata of {path} has more than {MOST_ALIASES} YAML aliases. Write the values out.")
        if nesting > DEEPEST_NESTING:
            raise MoeqError(f"The metadata of {path} is nested more than {DEEPEST_NESTING} deep. Flatten it.")


def as_text(value: Any) -> str | list[str] | None:
    """Return a field as text or a list of texts, or None if it is neither."""
    if isinstance(value, list):
        return [text for text in map(as_text, value) if isinstance(text, str)]
    if value is False:
        return "no"  # Norwegian, which YAML reads as a boolean
    return str(value) if isinstance(value, str | int | float) else None
