"""A config as it is published: the fields that name a place on the author's disk are emptied, and no other."""

from collections.abc import Collection
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from moeq.checkpoint.documents import json_bytes, read_json
from moeq.checkpoint.hub_cache import cached_origin

ORIGIN_KEYS = ("_name_or_path", "name_or_path")
"""The keys of any config that `upload` rewrites, since they hold a local path and no loader reads them."""
PATH_KEY_ENDINGS = ("path", "paths", "dir", "file", "files", "folder", "checkpoint", "model", "tower", "encoder")
"""The endings of the config keys under which an absolute path is taken for a place on the author's disk."""


def public_config(path: Path, base_model: str, local_paths: Collection[str]) -> bytes:
    """Return a config's bytes to send, which are the file's own if it names no local place."""
    config = read_json(path)
    public = _public_value("", config, tuple(local_paths))
    for key in ORIGIN_KEYS:
        if public.get(key):  # "runs/final" cannot be told from a Hub id, and loaders overwrite this key anyway
            public[key] = base_model
    return path.read_bytes() if public == config else json_bytes(public)


def _public_value(key: str, value: Any, local_paths: tuple[str, ...]) -> Any:
    """Return a config's value with each local path emptied, or replaced by its Hub id if it is in the Hub cache."""
    if isinstance(value, dict):
        return {name: _public_value(name, member, local_paths) for name, member in value.items()}
    if isinstance(value, list):
        return [_public_value(key, member, local_paths) for member in value]
    if not isinstance(value, str):
        return value
    if not (value.startswith(local_paths) or (key.endswith(PATH_KEY_ENDINGS) and _is_absolute(value))):
        return value
    if origin := cached_origin(value):
        return origin[0]
    return None if key.endswith("_file") else ""  # transformers looks beside the config for a file that is null


def _is_absolute(path: str) -> bool:
    return path.startswith(("~", "file://")) or PurePosixPath(path).is_absolute() or PureWindowsPath(path).is_absolute()
