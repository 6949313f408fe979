"""A checkpoint's tokenizer."""

from typing import Any

import transformers

from moeq.checkpoint.reader import Checkpoint
from moeq.model.experts import UnsupportedModel
from moeq.model.skeleton import plain_config, quiet, unsupported_on_failure

VOCABULARY_FILES = ("tokenizer.json", "*.model", "vocab.*", "tekken.json", "*.tiktoken")


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    """Only from transformers' own classes. Raises `UnsupportedModel` if that is not enough."""
    folder, config = checkpoint.folder, plain_config(checkpoint)
    if not any(any(folder.glob(pattern)) for pattern in VOCABULARY_FILES):  # transformers would make an empty one
        raise UnsupportedModel(f"{checkpoint.location.model} has no tokenizer. Put the model's tokenizer.json in it.")
    with quiet(), unsupported_on_failure(checkpoint, "load the tokenizer of"):
        return transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
