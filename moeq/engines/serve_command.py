"""The command that serves a checkpoint in one engine, on one chip, at one tensor-parallel size."""

from moeq.display.checkpoint import command_for
from moeq.engines.chips import CHIPS
from moeq.engines.loaders import loader_on_chip
from moeq.engines.support import ENGINES
from moeq.engines.traits import CheckpointTraits
from moeq.errors import MoeqError

CONTEXT_OPTIONS = {
    "vllm": "--max-model-len",
    "sglang": "--context-length",
    "trtllm": "--max_seq_len",
    "atom": "--max-model-len",
    "vllm-ascend": "--max-model-len",
    "fastdeploy": "--max-model-len",
}
"""The option with which each serving engine limits the tokens of one request."""


def serve_command(
    model: str, traits: CheckpointTraits, engine: str, chip: str, tp: int = 1, *, context: int | None = None
) -> str:
    """Return the shell command that serves the folder or Hub id `model`, or raise MoeqError if it would not load.

    `chip` is a key of `CHIPS`. The command has every variable and option that the engine needs there, those of the
    KV cache too. For transformers it is a line of Python, which has no use for `context`.
    """
    loader = loader_on_chip(ENGINES[engine], traits, chip, tp)
    if loader is None or tp not in loader.tp:
        raise MoeqError(f"{engine} is not known to load {model} on {CHIPS[chip]} at TP {tp}. See `moeq list engines`.")
    command = command_for(loader.command, model)
    if context and engine in CONTEXT_OPTIONS:
        command += f" {CONTEXT_OPTIONS[engine]} {context}"
    return command
