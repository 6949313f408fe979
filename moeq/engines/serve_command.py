"""The command that serves a checkpoint in one engine, on one chip, at one tensor-parallel size."""

from dataclasses import replace
from itertools import product

from moeq.display.shell import command_for
from moeq.engines.chips import CHIPS, USUAL_FIRST, chips_named
from moeq.engines.loaders import Loader, loader_on_chip
from moeq.engines.support import ENGINES, SERVING_ENGINES
from moeq.engines.traits import CheckpointTraits
from moeq.errors import MoeqError
from moeq.json_types import Json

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


def usual_loader(
    traits: CheckpointTraits, config: Json, engine: str | None, target: str | None, tp: int
) -> Loader | None:
    """Return how to serve a checkpoint with the engine, target and TP size that it was made for, if that can be done.

    What was left open becomes the most usual chip that will do, and the first serving engine there.
    """
    try:
        chips = chips_named(target) if target else USUAL_FIRST
    except MoeqError:  # a later release may have written a target that this one lacks
        return None
    engines = [ENGINES[engine]] if engine else SERVING_ENGINES
    engines = [one for one in engines if not one.edit_config or one.edit_config(config) == config]
    for chip, candidate in product(sorted(chips, key=USUAL_FIRST.index), engines):
        loader = loader_on_chip(candidate, traits, chip, tp)
        if loader and tp in loader.tp:
            return replace(loader, hardware=CHIPS[chip])
    return None
