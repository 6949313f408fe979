"""The checks of config.json, the tokenizer and the other files that a loader needs."""

import filecmp
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from moeq.checkpoint.documents import read_json
from moeq.checkpoint.hub_cache import cached_origin
from moeq.checkpoint.inference_files import inference_files, is_inference_file
from moeq.checkpoint.reader import CONFIG, Checkpoint
from moeq.checkpoint.record import Record, crc32_of
from moeq.errors import MoeqError
from moeq.formats.checkpoints.registry import QUANT_CONFIG_FILES

FORMAT_KEYS = {
    "quantization_config",
    "compression_config",
    "expert_dtype",
    "transformers_weights",
    "dtype",
    "torch_dtype",
}
"""The keys of config.json that a format or an engine may change."""
ORIGIN_KEYS = {"_name_or_path", "name_or_path"}
"""The keys of any config that `upload` rewrites, since they hold a local path and no loader reads them."""
MAY_BE_EMPTY = ("merges.txt", ".py")
"""The endings of the names of side files that are valid when empty."""
TOKENIZER_SAMPLE = "Each token goes to a few experts.\n\tdef f(x): return x ** 2  # 3.14, naïve, 混合专家, 🙂 "


def unreadable_files(checkpoint: Checkpoint) -> Iterator[str]:
    """Yield a message for each of the loader's files that is empty, or is not the JSON that its name promises."""
    for name in inference_files(checkpoint.folder):
        path = checkpoint.folder / name
        if path.stat().st_size == 0 and not name.endswith(MAY_BE_EMPTY):
            yield f"{name} is empty. Restore the source's."
        elif name.endswith(".json") and name not in checkpoint.documents:
            try:
                if not read_json(path) and name in ("tokenizer.json", "vocab.json"):
                    yield f"{name} holds no vocabulary. Restore the source's."
            except MoeqError as error:
                yield str(error)


def changed_since_written(checkpoint: Checkpoint, record: Record) -> Iterator[str]:
    """Yield a message for each file that a loader needs, and that is not as the record lists it."""
    if record.files is None:
        return
    for name, crc32 in record.files.items():
        path = checkpoint.folder / name
        if not _is_loaded(name, checkpoint):
            continue
        if not path.is_file():
            yield f"{name} was written, and is missing."
        elif crc32_of(path) != crc32:
            yield f"{name} has changed since it was written."
    for name in inference_files(checkpoint.folder):
        if name not in record.files:
            yield f"{name} was added after the checkpoint was written, and a loader would read it."


def _is_loaded(name: str, checkpoint: Checkpoint) -> bool:
    """Return whether a loader may read this side file: also another model's weights, and code that the config runs."""
    if name.endswith(".py") and "auto_map" in checkpoint.config:
        return True
    return is_inference_file(name) or name.endswith(".safetensors")


@dataclass
class SideFileComparison:
    """The comparison of the files beside a checkpoint's shards with the source's, and the messages that it gives."""

    checkpoint: Checkpoint
    source: Checkpoint
    record: Record | None
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def run(self) -> None:
        """Compare every file. Other tools save configs and tokenizers anew, so only theirs may differ in bytes."""
        copied = [name for name in self.source.side_files.sizes if _is_copied(name)]
        _, changed, missing = filecmp.cmpfiles(self.source.folder, self.checkpoint.folder, copied, shallow=False)
        if self.record is None:
            harmless = changed + missing
            if any(map(is_inference_file, harmless)):
                self.problems += _tokenizer_problems(self.checkpoint, self.source)
        else:
            self._compare_json(CONFIG, self.checkpoint.config, self.source.config, FORMAT_KEYS | ORIGIN_KEYS)
            harmless = [name for name in changed if not _is_loaded(name, self.source)]
            harmless += [name for name in missing if not self._is_needed(name)]
            self._compare_copies([name for name in changed + missing if name not in harmless])
            for name in filter(_is_copied, inference_files(self.checkpoint.folder)):
                if not (self.source.folder / name).exists():
                    self.problems.append(f"{name} is not in the source, and a loader would read it.")
        if harmless:
            self.notes.append(f"These files are missing or differ from the source's: {', '.join(harmless)}.")

    def _is_needed(self, name: str) -> bool:
        """Return whether a file of the source must be there. An upload may hold back scripts and subfolders."""
        if self.record is not None and name in (self.record.files or ()):
            return _is_loaded(name, self.source)
        return name in inference_files(self.source.folder) and not name.endswith(".py")

    def _compare_copies(self, names: list[str]) -> None:
        for name in names:
            path = self.checkpoint.folder / name
            if not path.is_file():
                self.problems.append(f"{name} of the source is missing, and a loader needs it.")
            elif not name.endswith("config.json"):
                self.problems.append(f"{name} should be a copy, but differs from the source's.")
            else:
                try:
                    self._compare_json(name, read_json(path), read_json(self.source.folder / name), ORIGIN_KEYS)
                except MoeqError:
                    self.problems.append(f"{name} should be a copy, but differs from the source's.")

    def _compare_json(self, name: str, ours: Any, theirs: Any, free_keys: set[str]) -> None:
        for key, found, expected in _differences(ours, theirs, free_keys):
            message = f"{name} has {key} = {_shown(found)}, and the source's has {_shown(expected)}."
            if self._was_blanked_on_upload(name, found, expected):
                self.warnings.append(f"{message} The upload took it for a local path.")
            else:
                self.problems.append(message)

    def _was_blanked_on_upload(self, name: str, found: Any, expected: Any) -> bool:
        """Return whether a config's value differs only because `upload` emptied a local path in it.

        An uploaded record names no folder as its source, and lists the file as it was sent.
        """
        if self.record is None or self.record.source.startswith("/"):
            return False
        if self.record.files is not None and self.record.files.get(name) != crc32_of(self.checkpoint.folder / name):
            return False
        if not (isinstance(expected, str) and _has_separator(expected)):
            return False
        origin = cached_origin(expected)
        if origin is not None:
            return found == origin[0]
        return found in ("", None)


def _is_copied(name: str) -> bool:
    """Return whether an output holds the source's file of this name unchanged."""
    return (
        name not in (CONFIG, *QUANT_CONFIG_FILES) and name.lower() != "readme.md" and not name.startswith(("moeq", "."))
    )


def _differences(ours: Any, theirs: Any, free_keys: set[str], path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yield the path and both values of each place where two JSON documents differ."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for key in sorted((ours.keys() | theirs.keys()) - free_keys):
            yield from _differences(ours.get(key), theirs.get(key), free_keys, f"{path}.{key}" if path else key)
    elif isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        for index, (found, expected) in enumerate(zip(ours, theirs, strict=True)):
            yield from _differences(found, expected, free_keys, f"{path}[{index}]")
    elif repr(ours) != repr(theirs):  # unlike ==, this finds NaN equal to itself
        yield path, ours, theirs


def _shown(value: Any) -> str:
    """Return a value for a message, which may be passed on: short, and not a local path."""
    return "what may be a path" if _has_separator(str(value)) else f"{value!r:.60}"


def _has_separator(text: str) -> bool:
    return "/" in text or "\\" in text


def _tokenizer_problems(checkpoint: Checkpoint, source: Checkpoint) -> list[str]:
    """Return a message if a tokenizer that another tool saved does not load, or gives other ids than the source's."""
    from moeq.modeling.text.tokenizer import load_tokenizer

    try:
        expected = load_tokenizer(source)
    except MoeqError:
        return []
    try:
        found = load_tokenizer(checkpoint)
    except MoeqError as error:
        return [str(error)]
    same_vocabulary = expected.get_vocab().items() <= found.get_vocab().items()  # a tool may add a padding token
    if not same_vocabulary or found.encode(TOKENIZER_SAMPLE) != expected.encode(TOKENIZER_SAMPLE):
        return ["The tokenizer gives other ids than the source's."]
    if expected.chat_template and not found.chat_template:
        return ["The source's chat template is missing."]
    return []
