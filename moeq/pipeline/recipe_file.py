"""The YAML of a recipe file, read with every value left as text for the recipe's own types to parse."""

from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from moeq.checkpoint.documents import read_bytes
from moeq.errors import MoeqError
from moeq.json_types import Json

MAX_RECIPE_BYTES = 100_000
MAX_NESTING = 8
NULLS = ("", "~", "null")


class _Loader(yaml.BaseLoader):
    """A YAML loader that guesses no types and refuses repeated keys.

    `safe_load` would read 010 as 8, and keep the last of two equal keys.
    """

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping = super().construct_mapping(node, deep)
        for key, count in Counter(key.value for key, _ in node.value).items():
            if count > 1:
                raise yaml.YAMLError(f"{key!r} is given twice")
        return {key: None if value in NULLS else value for key, value in mapping.items()}


def read_recipe_file(path: Path) -> Json:
    """Return the keys and values of a recipe file, as they were typed."""
    data = read_bytes(path, MAX_RECIPE_BYTES)
    try:
        _check_structure(data)
        document = yaml.load(data, _Loader)
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise MoeqError(f"Recipe {path} is not valid YAML: {_cause(error)}.") from None
    if document is None:
        raise MoeqError(f"Recipe {path} is empty. Give it `key: value` lines, such as `scheme: mxfp4`.")
    if not isinstance(document, dict):
        raise MoeqError(f"Recipe {path} must hold `key: value` lines, such as `scheme: mxfp4`, not {document!r:.60}.")
    return document


def _cause(error: Exception) -> str:
    """Return a YAML error on one line.

    The faulty line and the one before are quoted with escapes, to show a tab or the like.
    """
    if isinstance(error, yaml.MarkedYAMLError) and (mark := error.problem_mark) and mark.buffer:
        lines = mark.buffer.rstrip("\0").splitlines()[max(mark.line - 1, 0) : mark.line + 1]
        return f"{error.problem}, at line {mark.line + 1}, near {[line[:60] for line in lines]}"
    return " ".join(str(error).split())


def _check_structure(data: bytes) -> None:
    """Refuse aliases and deep nesting, with which a small file can take any amount of time and memory."""
    depth = 0
    for event in yaml.parse(data, _Loader):
        if isinstance(event, yaml.AliasEvent):
            raise yaml.YAMLError("aliases (*name) are not supported; write the value out")
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > MAX_NESTING:
            raise yaml.YAMLError("its brackets or indents go deeper than any recipe needs")
