"""The names of the files that belong to a model, which are the only ones that an upload sends unasked."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

CONFIG_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "processor_config.json",
    "preprocessor_config.json",
    "*_preprocessor_config.json",
)
TOKENIZER_FILES = (
    "tokenizer.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model",
    "tokenizer.model.v[0-9]*",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tiktoken.model",
    "*.tiktoken",
    "tekken.json",
    "chat_template.jinja",
    "chat_template.json",
)
CODE_FILES = (
    "modeling.py",
    "modeling_*.py",
    "configuration_*.py",
    "tokenization_*.py",
    "processing_*.py",
    "image_processing_*.py",
    "video_processing_*.py",
    "feature_extraction_*.py",
)
NESTED_FILES = ("additional_chat_templates/*.jinja", "custom_generate/generate.py", "custom_generate/requirements.txt")
"""The files that transformers reads from subfolders with fixed names."""
WEIGHT_FILES = ("model*.safetensors", "diffusion_pytorch_model*.safetensors", "*.safetensors.index.json")
"""The weight files of a component in a subfolder, such as a speech codec."""
LICENCE = re.compile(
    r"(model[-_]|third[-_]party[-_])?(licen[cs]es?|copying|notices?|use_policy|usage_policy)"
    r"([-_.](model|code|weights|mit|apache))?(\.(txt|md|rst|pdf))?",
    re.IGNORECASE,
)


def is_model_file(name: str) -> bool:
    """Return whether a file's name is one that belongs to a model, whatever folder it is in."""
    base = PurePosixPath(name).name
    return (
        matches_any(name, NESTED_FILES)
        or matches_any(base, (*CONFIG_FILES, *TOKENIZER_FILES, *CODE_FILES, *WEIGHT_FILES))
        or is_licence(base)
    )


def is_config(name: str) -> bool:
    """Return whether a file is a model's, tokenizer's or processor's config."""
    return matches_any(PurePosixPath(name).name, CONFIG_FILES)


def matches_any(name: str, patterns: Sequence[str]) -> bool:
    """Return whether a path matches one of some shell patterns, in which no wildcard matches a slash."""
    return any(name.count("/") == pattern.count("/") and fnmatchcase(name, pattern) for pattern in patterns)


def is_licence(name: str) -> bool:
    """Return whether a file is a licence, a notice or a use policy."""
    return LICENCE.fullmatch(PurePosixPath(name).name) is not None
