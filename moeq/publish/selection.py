"""Which of a folder's files an upload sends, and which it holds back. Only known kinds go unasked."""

import ast
import glob
import os
import shlex
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from moeq.checkpoint.documents import read_bytes, read_json
from moeq.checkpoint.hub_cache import cached_origin
from moeq.checkpoint.index import INDEX
from moeq.checkpoint.record import ACCURACY, RECIPE, RECORD, SMOOTHING, Record
from moeq.errors import MoeqError
from moeq.formats.checkpoints.registry import QUANT_CONFIG_FILES
from moeq.publish.model_files import (
    CODE_FILES,
    CONFIG_FILES,
    NESTED_FILES,
    TOKENIZER_FILES,
    WEIGHT_FILES,
    is_config,
    is_licence,
    matches_any,
)
from moeq.publish.source_repo import SourceRepo

CARD = "README.md"
GENERATED_FILES = (CARD, RECORD, RECIPE, ACCURACY)
"""The files that an upload writes afresh, in place of the folder's own."""
LARGEST_MODULE = 10_000_000
"""The size in bytes of the largest Python file whose imports are followed."""
TOOL_FOLDERS = (".git", ".cache")
"""The folders under which the Hub accepts no file."""


@dataclass(frozen=True)
class FileSelection:
    """A checkpoint's files, sorted by whether and why they are sent. The shards and generated files are left out."""

    needed: list[str]
    """The files that a loader reads."""
    included: list[str]
    """The other files that --include names."""
    optional: list[str]
    """The licences and the Hub source's unchanged files, which are sent unless they hold a secret."""
    held_back: list[str]
    """The files that are not sent."""


def select_files(folder: Path, record: Record, source: SourceRepo, include: Sequence[str]) -> FileSelection:
    """Choose the files to send. A needed file that came through a link out of its folder is refused."""
    patterns = [include] if isinstance(include, str) else include
    included = {name for pattern in patterns for name in _glob(folder, str(pattern))}
    written = {name for name in record.files or () if _is_inside(name) and (folder / name).is_file()}
    names = {*_walk(folder, ""), *written, *included} - {*record.shards, *GENERATED_FILES}
    components = _component_folders(folder, names, written)
    needed = {name for name in names if _is_loaded(name, components)}
    needed |= _model_code(folder, needed, names)
    if record.smoothing:
        needed.add(SMOOTHING)  # verify and convert read it

    files = {name for name in names if (folder / name).is_file()}
    optional = {name for name in files if _parent(name) in components and is_licence(name)}
    optional |= {name for name in files - needed if _is_source_file(name, folder, source)}

    wanted = needed | optional | included
    linked = {name for name in wanted - included if name in record.linked_files or _leads_away(folder, name, wanted)}
    if refused := sorted(linked & needed):
        raise MoeqError(
            f"The model needs {refused[0]}, which comes through a link to a file elsewhere. "
            f"If it may be published, add --include {shlex.quote(refused[0])}."
        )
    sent = wanted - linked
    folders_of_sent = {str(parent) for name in sent for parent in PurePosixPath(name).parents}
    included = (included & names) - needed
    return FileSelection(
        needed=sorted(needed),
        included=sorted(included),
        optional=sorted(optional - linked - included - needed),
        held_back=sorted(names - sent - folders_of_sent),
    )


def _walk(folder: Path, top: str) -> Iterator[str]:
    """Yield the files under `folder / top`. A link to a folder, and a tool's folder, each count as one file."""
    for parent, folders, files in os.walk(folder / top):
        closed = [name for name in folders if name in TOOL_FOLDERS or Path(parent, name).is_symlink()]
        folders[:] = [name for name in folders if name not in closed]
        for name in (*files, *closed):
            yield Path(parent, name).relative_to(folder).as_posix()


def _glob(folder: Path, pattern: str) -> list[str]:
    """Return the files that one --include names, as a shell would find them. A folder stands for its files."""
    if not _is_inside(pattern):
        raise MoeqError(f"--include {pattern!r} must be a path or a pattern inside the checkpoint, relative to it.")
    matches = [pattern]
    if not os.path.lexists(folder / pattern):
        matches = glob.glob(pattern, root_dir=folder, recursive=True)  # noqa: PTH207 (Path.glob takes hidden files)
    found = set()
    for match in map(PurePosixPath, matches):
        found.add(str(match))
        for name in _walk(folder, str(match)):
            is_hidden = "/." in f"/{name}".removeprefix(f"/{match}")
            if not is_hidden:
                found.add(name)
    files = [name for name in found if (folder / name).is_file() and set(name.split("/")).isdisjoint(TOOL_FOLDERS)]
    if not files:
        raise MoeqError(f"--include {pattern!r} matches no file in {folder} that can be sent. Check its spelling.")
    return files


def _component_folders(folder: Path, names: Collection[str], written: Collection[str]) -> set[str]:
    """Return the folders that a loader reads: the top one, and copied ones that a config names or with weights."""
    named = set()
    for name in names:
        if matches_any(name, CONFIG_FILES):
            named |= {str(PurePosixPath(value)) for value in _strings(read_json(folder / name))}
    named &= {_parent(name) for name in written}
    submodels = {_parent(name) for name in written if matches_any(PurePosixPath(name).name, WEIGHT_FILES)}
    return {".", *named, *submodels}


def _is_loaded(name: str, components: Collection[str]) -> bool:
    """Return whether a loader reads a file, given the folders that it looks in."""
    if name in (INDEX, *QUANT_CONFIG_FILES) or matches_any(name, NESTED_FILES):
        return True
    patterns = [*CONFIG_FILES, *TOKENIZER_FILES, *CODE_FILES]
    if _parent(name) != ".":  # the top folder's weights are the shards
        patterns += WEIGHT_FILES
    return _parent(name) in components and matches_any(PurePosixPath(name).name, patterns)


def _model_code(folder: Path, needed: Collection[str], names: Collection[str]) -> set[str]:
    """Return the modules that a config's `auto_map` names, and all that the model's code imports. None is run."""
    pending = [name for name in needed if name.endswith(".py")]
    for config in filter(is_config, needed):
        for reference in _strings(read_json(folder / config).get("auto_map")):
            module = reference.rpartition(".")[0].replace(".", "/")
            pending.append(os.path.normpath(f"{_parent(config)}/{module}.py"))
    found = set()
    while pending:
        name = pending.pop()
        if name in names and name not in found:
            found.add(name)
            pending += _imported_files(folder, name)
    return found


def _imported_files(folder: Path, name: str) -> Iterator[str]:
    """Yield the files that a module's relative imports may stand for."""
    try:
        tree = ast.parse(read_bytes(folder / name, LARGEST_MODULE))
    except (SyntaxError, ValueError, RecursionError) as error:
        raise MoeqError(f"{folder / name} is not valid Python: {error}. Mend it, or move it away.") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level:
            package = PurePosixPath(name, "../" * node.level, *(node.module or "").split("."))
            for module in (package, *(package / alias.name for alias in node.names)):
                yield f"{os.path.normpath(module)}.py"
                yield os.path.normpath(f"{module}/__init__.py")


def _is_source_file(name: str, folder: Path, source: SourceRepo) -> bool:
    """Return whether a file is the Hub source's own. Its card, and the Hub's .gitattributes, are not for copying."""
    return name.lower() != CARD.lower() and not name.startswith(".") and source.holds(name, folder / name)


def _leads_away(folder: Path, name: str, wanted: Collection[str]) -> bool:
    """Return whether a path is a link to anything but a wanted file, or a blob of the Hub cache that holds `folder`."""
    target = Path(os.path.realpath(folder / name))
    if target.is_relative_to(folder):
        return target.relative_to(folder).as_posix() not in wanted
    return not (cached_origin(str(folder)) and target.is_relative_to(folder.parents[2]))


def _strings(value: Any) -> Iterator[str]:
    """Yield every string in a JSON value, however deeply it is nested."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        for member in value.values():
            yield from _strings(member)
    elif isinstance(value, list):
        for member in value:
            yield from _strings(member)


def _is_inside(name: str) -> bool:
    return bool(name) and not name.startswith("/") and ".." not in name.split("/")


def _parent(name: str) -> str:
    return str(PurePosixPath(name).parent)
