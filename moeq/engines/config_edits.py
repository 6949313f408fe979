"""The last edits to an output's config.json: what an engine needs, and the guards that stop one from misreading it."""

from moeq.engines.chips import CHIPS
from moeq.engines.engine import Engine
from moeq.engines.known_bug import KnownBug
from moeq.engines.support import ENGINES, SERVING_ENGINES
from moeq.engines.support.transformers import TRANSFORMERS
from moeq.engines.traits import CheckpointTraits
from moeq.formats.checkpoints.metadata import CheckpointMetadata
from moeq.formats.checkpoints.output_manifest import OutputManifest
from moeq.formats.checkpoints.registry import FORMATS, format_of
from moeq.json_types import Json

TRANSFORMERS_GUARD = "transformers_weights"
"""The config key with which moeq stops stock transformers from loading a checkpoint that it would misread.

The key names transformers' weights file. transformers raises on a value that is no such name, and shows the value.
"""
GUARD_MESSAGE = "Stock transformers is not known to load this rightly. Put `import moeq.hf` before `from_pretrained`."
SUB_CONFIGS = ("text_config", "thinker_config")
"""The parts of a config from which transformers can load the language model alone."""


def edit_config(config: Json, model_type: str, manifest: OutputManifest) -> Json:
    """Return an output's config.json as its model type and the engines need it.

    Its quantization_config must already be in place.
    """
    for format in FORMATS.values():
        if model_type in format.model_types:
            config = config | format.model_keys(manifest)
    if manifest.engine and (edit := ENGINES[manifest.engine].edit_config):
        config = edit(config)

    declared = format_of(CheckpointMetadata({"config.json": config}, manifest.tensors))
    traits = CheckpointTraits.of(model_type, declared.name, manifest)
    for engine in SERVING_ENGINES:
        for bug in engine.bugs(traits):
            if bug.guard:
                config = config | {"quantization_config": config["quantization_config"] | bug.guard}
    is_plain = declared.quant_method is None and not manifest.schemes
    loads_in_transformers = is_plain or any(TRANSFORMERS.match(traits, chip, tp=1).loads for chip in CHIPS)
    return _set_transformers_guard(config, guarded=not loads_in_transformers)


def is_guarded(config: Json, engine: Engine, bug: KnownBug) -> bool:
    """Return whether `config` makes an engine raise before it meets `bug`."""
    if engine is TRANSFORMERS:
        return config.get(TRANSFORMERS_GUARD) == GUARD_MESSAGE
    declared = config.get("quantization_config") or {}
    return bug.guard is not None and bug.guard.items() <= declared.items()


def _set_transformers_guard(config: Json, guarded: bool) -> Json:
    """Return `config` with the guard against stock transformers, or without it.

    The source's own value for that key goes either way, since it spoke of the source's files.
    """
    edited = {key: value for key, value in config.items() if key != TRANSFORMERS_GUARD}
    for key in SUB_CONFIGS:
        if isinstance(edited.get(key), dict):
            edited[key] = _set_transformers_guard(edited[key], guarded)
    if guarded:
        edited[TRANSFORMERS_GUARD] = GUARD_MESSAGE
    return edited
