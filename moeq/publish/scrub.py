"""The small files as they are sent: with no local path in them."""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from moeq.checkpoint.documents import Json, json_bytes, read_json
from moeq.checkpoint.location import HUB_ID, cached_origin
from moeq.checkpoint.record import Record
from moeq.errors import MoeqError
from moeq.pipeline.recipe import DEFAULT_TEXT

log = logging.getLogger("moeq")

LOCAL_TEXT = "unpublished-text"
"""Stands for a text that lies on the author's disk."""
HUB_TEXT = re.compile(r"(?:hf://datasets/)?\w[\w.-]*/\w[\w.@-]*/.+", re.ASCII)
LOCAL_PATH = re.compile(r"(?:/[^/\n]+/|~\w*/|\.\.?/|[A-Za-z]:[\\/]|\\\\\w|file://)[^\n]*")
MODEL_TEXT = re.compile(r"(?:tokens?|tokens_decoder|template|prompts?)$")
"""Keys whose values the model reads, however much they look like paths."""
NEEDED_TO_LOAD = re.compile(r"\.py$|\.jinja$|config\.json$|^tokenizer")
LARGEST_SEARCHED = 100_000_000


def public_record(record: Record) -> Record:
    """A local source becomes its Hub id if it lay in the Hub cache, and "" if not."""
    source, revision = record.source, record.revision
    if revision is None:
        source, revision = cached_origin(source) or ("", None)
    recipe = dict(record.recipe)
    # A recipe holds a local text by its whole path, so OWNER/NAME/PATH can only be a dataset's file.
    if recipe.get("calibration", DEFAULT_TEXT) != DEFAULT_TEXT and not HUB_TEXT.fullmatch(str(recipe["calibration"])):
        recipe["calibration"] = LOCAL_TEXT
    return replace(record, source=source, revision=revision, recipe=recipe)


def public_text(text: Any) -> str:
    """Of the text that `verify` measured on, only the name."""
    return re.split(r"[/\\]", str(text or ""))[-1] or LOCAL_TEXT


def public_config(path: Path, base_model: str) -> Path | bytes:
    """A config, tokenizer config or the like: the file itself if it is clean, or else new bytes."""
    document = read_json(path)
    public = _without_paths("", document)
    for key in ("_name_or_path", "name_or_path"):
        if public.get(key):  # "runs/final" cannot be told from a Hub id, and loaders overwrite this key anyway
            public[key] = base_model
    return path if json_bytes(public) == json_bytes(document) else json_bytes(public)


def _without_paths(key: str, value: Any) -> Any:
    if MODEL_TEXT.search(key):
        return value
    if isinstance(value, dict):
        return {name: _without_paths(name, member) for name, member in value.items()}
    if isinstance(value, list):
        return [_without_paths(key, member) for member in value]
    if not isinstance(value, str):
        return value
    if origin := cached_origin(value):
        return origin[0]
    names_a_place = key.endswith(("_path", "_file", "_dir")) and re.search(r"[/\\]", value)
    if LOCAL_PATH.fullmatch(value) or (names_a_place and "://" not in value and not HUB_ID.fullmatch(value)):
        return None if key.endswith("_file") else ""  # transformers looks beside the config for a file that is null
    return value


def known_paths(folder: Path, record: Record, measured: Json) -> list[str]:
    """This machine's paths that a run may have left in a file. One as short as /root is also a tokenizer's word."""
    paths = (folder, Path.home(), record.source, record.recipe.get("calibration"), measured.get("text"))
    return [str(path) for path in paths if re.match(r"/[^/]+/[^/]", str(path))]


def without_leaks(files: Mapping[str, Path | bytes], paths: list[str]) -> dict[str, Path | bytes]:
    """A log or a report that holds one of `paths` stays behind. A file that the model needs cannot."""
    kept = {}
    for name, file in files.items():
        small = isinstance(file, Path) and file.stat().st_size <= LARGEST_SEARCHED
        data = file if isinstance(file, bytes) else file.read_bytes() if small else b""
        leak = next((path for path in paths if path.encode(errors="surrogateescape") in data), None)
        if leak is None:
            kept[name] = file
        elif NEEDED_TO_LOAD.search(name):
            raise MoeqError(f"{name} holds the local path {leak}, and moeq sends none. Take it out of that file.")
        else:
            log.warning("Leaving out %s: it holds the local path %s.", name, leak)
    return kept
