"""The files beside the shards that inference depends on: configs, tokenizers, processors and model code."""

from fnmatch import fnmatchcase
from pathlib import Path

from moeq.formats.checkpoints.registry import QUANT_CONFIG_FILES

MODEL_FILES = ("config.json", "generation_config.json", *QUANT_CONFIG_FILES)
TOKENIZER_FILES = (
    *("tokenizer*.json", "vocab.json", "vocab.txt", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
    *("*.model", "tokenizer.model.*", "*.tiktoken", "tekken.json", "chat_template.json", "*.jinja"),
)
PROCESSOR_FILES = ("*processor_config.json",)
CODE_FILES = ("modeling*.py", "configuration*.py", "tokenization*.py", "*processing*.py")
PATTERNS = (*MODEL_FILES, *TOKENIZER_FILES, *PROCESSOR_FILES, *CODE_FILES)


def is_inference_file(name: str) -> bool:
    """Return whether a loader reads the file at this relative path. Logs, cards and licences are not such files."""
    return any(fnmatchcase(Path(name).name, pattern) for pattern in PATTERNS)


def inference_files(folder: Path) -> list[str]:
    """Return the relative paths of the files in `folder` that a loader reads, with any additional chat templates."""
    paths = [*folder.iterdir(), *folder.glob("additional_chat_templates/*")]
    names = (path.relative_to(folder).as_posix() for path in paths if path.is_file())
    return sorted(filter(is_inference_file, names))
