"""The loader of a checkpoint's tokenizer, with its chat template."""

from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer

from moeq.checkpoint.documents import read_json
from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError
from moeq.modeling.adapter import quiet
from moeq.modeling.config import plain_config
from moeq.modeling.failures import WITHOUT_THE_MODEL, UnsupportedModel

VOCABULARY_FILES = ("tokenizer.json", "*.model", "vocab.*", "tekken.json", "*.tiktoken")
"""The patterns of the files that can hold a tokenizer's vocabulary."""
PROCESSOR_FILES = ("processor_config.json", "chat_template.json")
"""The files where a multimodal model may keep its chat template, in the order in which its processor reads them."""
NO_FILE_ADVICE = (
    "Put a tokenizer.json for the model in its folder. transformers.integrations.tiktoken.convert_tiktoken_to_fast "
    "makes one from a tiktoken vocabulary."
)
OWN_CLASS_ADVICE = 'Take "auto_map" and "tokenizer_class" out of tokenizer_config.json, so that tokenizer.json is used.'


def load_tokenizer(checkpoint: Checkpoint | str | Path) -> Any:
    """Return the tokenizer of a checkpoint or a folder, built by transformers' own classes.

    Raises `MoeqError` if it is missing, empty or damaged. The error is an `UnsupportedModel` only where transformers
    has no class for the model or its tokenizer.
    """
    if not isinstance(checkpoint, Checkpoint):
        checkpoint = Checkpoint.open(checkpoint)
    folder, name = checkpoint.folder, checkpoint.location.model
    _check_files(folder, name)
    config = plain_config(checkpoint)
    try:
        with quiet():
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
            sample = tokenizer.encode("The 3 words.", add_special_tokens=False)
    except ImportError as error:
        raise MoeqError(f"The tokenizer of {name} needs a library ({_cause(error)}). Install it.") from error
    except Exception as error:  # transformers raises errors of every kind here
        has_file = (folder / "tokenizer.json").is_file()
        if not has_file or _names_its_own_class(folder):
            raise UnsupportedModel(
                f"transformers cannot build the tokenizer of {name} from its files ({_cause(error)}), and moeq never "
                f"runs a checkpoint's code. {OWN_CLASS_ADVICE if has_file else NO_FILE_ADVICE}"
            ) from error
        raise _damaged(name, _cause(error)) from error
    if set(sample) <= set(tokenizer.all_special_ids):
        raise _damaged(name, "it has no token for plain words")
    tokenizer.chat_template = tokenizer.chat_template or _processor_template(folder)
    return tokenizer


def _check_files(folder: Path, name: str) -> None:
    """Refuse what transformers would quietly replace with an empty vocabulary or no template."""
    vocabularies = [path for pattern in VOCABULARY_FILES for path in folder.glob(pattern) if path.is_file()]
    if not vocabularies:
        raise MoeqError(f"{name} has no tokenizer. Put the model's tokenizer.json in it. {WITHOUT_THE_MODEL}")
    for path in [*vocabularies, *folder.glob("tokenizer_config.json"), *folder.glob("chat_template.*")]:
        if path.is_file() and path.stat().st_size == 0:
            raise _damaged(name, f"{path.name} is empty")
    if (path := folder / "tokenizer.json").is_file():
        try:
            Tokenizer.from_file(str(path))
        except Exception as error:  # tokenizers raises no narrower class
            raise _damaged(name, f"{path.name}: {error}") from error


def _names_its_own_class(folder: Path) -> bool:
    path = folder / "tokenizer_config.json"
    return path.is_file() and "auto_map" in read_json(path)


def _processor_template(folder: Path) -> str | None:
    """Return the chat template that a multimodal model's processor would use, or None."""
    for file in PROCESSOR_FILES:
        if (folder / file).is_file() and (template := read_json(folder / file).get("chat_template")):
            return template
    return None


def _damaged(name: str, cause: str) -> MoeqError:
    return MoeqError(f"The tokenizer of {name} is damaged ({cause}). Copy its files from the original model again.")


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
