"""The folder that the user names with -o: which of its files are moeq's, and how they give way to new ones.

A file is deleted only if the record lists it and its CRC-32 shows that it still holds what moeq wrote.
"""

import logging
import os
import shutil
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

from zlib_ng import zlib_ng

from moeq.checkpoint.index import INDEX, SINGLE_FILE
from moeq.checkpoint.reader import CONFIG
from moeq.checkpoint.record import ACCURACY, RECORD, Record, crc32_of, read_record
from moeq.errors import MoeqError
from moeq.formats.checkpoints.registry import FORMATS, QUANT_CONFIG_FILES
from moeq.pipeline.disk import files_under, sync_folder

log = logging.getLogger("moeq")

WORK_SUFFIX = ".moeq-partial"
READ_BY_LOADERS = (INDEX, SINGLE_FILE, *QUANT_CONFIG_FILES)
"""The files that, if left beside a new output, would have it loaded as another model or format."""
IN_AN_EMPTY_FOLDER = {WORK_SUFFIX, "lost+found"}
"""The entries that a folder may hold and still count as empty. A new volume comes with lost+found."""

OwnFiles = Mapping[str, str | None]
"""The CRC-32 of each file that moeq wrote, or None where it was not recorded."""


class OutputExists(MoeqError):
    """A refusal to replace an earlier output without --overwrite."""

    code = "output_exists"

    def __init__(self, output: Path, difference: str | None = None) -> None:
        since = f", and since that was made, {difference}" if difference else ""
        super().__init__(f"{output} already holds a moeq output{since}. Add --overwrite, or choose another -o.")


def content_crc32(content: Path | bytes) -> str:
    """Return the CRC-32 of a file, or of the bytes that one is to hold, as a record gives it."""
    return f"{zlib_ng.crc32(content):08x}" if isinstance(content, bytes) else crc32_of(content)


def record_in(output: Path) -> Record | None:
    """Return the record of an earlier output, or None if the folder holds none that can be read."""
    with suppress(MoeqError):  # anything may be called moeq.json
        return read_record(output)
    return None


def work_folders(output: Path) -> tuple[Path, Path]:
    """Return the two places where a run may work: beside a new `output`, and inside one that exists."""
    return Path(f"{output}{WORK_SUFFIX}"), output / WORK_SUFFIX


def is_unfinished(path: Path) -> bool:
    """Return whether `path` is part of a work folder, or an output that a run has yet to fill."""
    if any(part.endswith(WORK_SUFFIX) for part in path.parts[-2:]):
        return True
    return not (path / CONFIG).exists() and any(folder.is_dir() for folder in work_folders(path))


def files_to_replace(output: Path, new_files: Collection[str], overwrite: bool) -> OwnFiles:
    """Return the files of an earlier output, or refuse a folder that `new_files` cannot safely go into."""
    if not output.exists():
        return {}
    if not output.is_dir():
        raise MoeqError(f"{output} is a file, and moeq did not write it. Choose another -o.")
    if all(path.name in IN_AN_EMPTY_FOLDER for path in output.iterdir()):
        return {}
    if (record := record_in(output)) is None:
        raise MoeqError(f"{output} exists, and moeq did not write it, so it is never replaced. Choose another -o.")
    if not overwrite:
        raise OutputExists(output)
    listed = _listed_files(record, new_files)
    own = {name: listed[name] for name in sorted(files_under(output)) if name in listed}
    refuse_clashes(output, [name for name in (*new_files, *READ_BY_LOADERS) if name not in own])
    return own


def refuse_clashes(output: Path, names: Collection[str]) -> None:
    """Refuse if one of `names` is taken in `output`, or if the way to it leads through a link or a file."""
    for name in names:
        parents = [output / parent for parent in PurePosixPath(name).parents[:-1]]
        taken = [path for path in parents if path.is_symlink() or path.is_file()]
        if os.path.lexists(output / name):
            taken.append(output / name)
        if taken:
            raise MoeqError(
                f"{taken[0]} is in the way of the new output, and moeq did not write it. Move it, or choose another -o."
            )


def remove_output(output: Path, own: OwnFiles) -> None:
    """Remove an earlier output, config.json first, so that what is left never loads. An edited file is renamed."""
    for name in sorted(own.keys() & files_under(output), key=lambda name: (name != CONFIG, name)):
        path = output / name
        if path.is_symlink() or (own[name] is not None and crc32_of(path) != own[name]):
            backup = _free_backup_name(path)
            path.rename(backup)
            log.warning(f"{path} has changed since moeq wrote it, so it is kept as {backup.name}.")
        else:
            path.unlink()
            remove_empty_folders(output, name)
        if name == CONFIG:
            sync_folder(output)
    sync_folder(output)


def move_files(built: Path, output: Path) -> None:
    """Move a whole checkpoint into an existing folder, config.json last, so that a part of it never loads."""
    names = sorted(files_under(built), key=lambda name: (name == CONFIG, name))
    refuse_clashes(output, names)
    for name in names:
        (output / name).parent.mkdir(parents=True, exist_ok=True)
        if name == CONFIG:
            sync_folder(output)
        shutil.move(built / name, output / name)
    sync_folder(output)


def remove_empty_folders(root: Path, name: str) -> None:
    """Remove the folders under `root` that held only the file `name`."""
    with suppress(OSError):
        for parent in PurePosixPath(name).parents[:-1]:
            (root / parent).rmdir()


def _listed_files(record: Record, new_files: Collection[str]) -> OwnFiles:
    """Return the files that a record vouches for.

    Where it lists only shards, the other files that a new run would write count as moeq's too.
    """
    files: OwnFiles | None = record.files
    if files is None:
        names = list(new_files)
        if len(record.shards) > 1:
            names.append(INDEX)
        if written_format := FORMATS.get(str(record.recipe.get("format"))):
            names += written_format.quant_config_files
        files = dict.fromkeys(name for name in names if not name.endswith(".safetensors"))
    return {**files, **record.shards, RECORD: None, ACCURACY: None}


def _free_backup_name(path: Path) -> Path:
    """Return the first of NAME.bak, NAME.bak1 and so on that is not taken."""
    backup, number = Path(f"{path}.bak"), 0
    while os.path.lexists(backup):
        number += 1
        backup = Path(f"{path}.bak{number}")
    return backup
