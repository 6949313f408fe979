"""The description that `moeq inspect` gives of a checkpoint, from its headers alone."""

from collections import Counter
from dataclasses import asdict

from moeq.checkpoint.reader import CONFIG, Checkpoint
from moeq.checkpoint.record import read_record
from moeq.engines import ENGINES, CheckpointTraits, as_made_for, cautions, loaders, serving_flags
from moeq.formats.checkpoints.base import CheckpointFormat
from moeq.formats.checkpoints.metadata import CheckpointMetadata
from moeq.formats.checkpoints.output_manifest import OutputManifest
from moeq.formats.schemes import SCHEMES
from moeq.json_types import Json


def describe_checkpoint(checkpoint: Checkpoint) -> Json:
    """Return what a checkpoint holds, who loads it, and how large each scheme would make it."""
    record = read_record(checkpoint.folder)
    engine, target, tp = made_for(checkpoint)
    config = checkpoint.documents[CONFIG]
    experts = describe_experts(config, checkpoint.format, _manifest(checkpoint, engine), target, tp)
    rest = checkpoint.nbytes - experts["expert_bytes"]
    return {
        "model": checkpoint.location.model,
        "revision": checkpoint.location.revision,
        "model_type": checkpoint.model_type,
        "family": checkpoint.family.name if checkpoint.family else None,
        "bytes": checkpoint.nbytes,
        "shards": len(checkpoint.shards),
        "tensors": len(checkpoint.tensors),
        **experts,
        "other_quantized_modules": len(checkpoint.linears),
        "layers": [
            {
                "name": layer.name,
                "index": layer.index,
                "experts": layer.shape.count,
                "hidden_size": layer.shape.hidden,
                "intermediate_size": layer.shape.intermediate,
                "storage": layer.codec.naming.name,
                "scheme": str(layer.scheme),
            }
            for layer in checkpoint.layers
        ],
        "estimated_bytes": {
            name: rest + round(experts["expert_weights"] * scheme.weights.bits_per_weight / 8)
            for name, scheme in SCHEMES.items()
        },
        "record": {key: value for key, value in asdict(record).items() if key != "shards"} if record else None,
    }


def describe_experts(
    config: Json, format: CheckpointFormat, manifest: OutputManifest, target: str | None, tp: int
) -> Json:
    """Return the experts' schemes and sizes, and the engines that load them, for `inspect` and for a run's summary.

    `target` and `tp` are the target and the tensor-parallel size that the checkpoint was made for.
    """
    traits = CheckpointTraits.of(str(config.get("model_type")), format.name, manifest)
    codecs = manifest.layers.values()
    weights = sum(codec.shape.count * codec.shape.weights_each for codec in codecs)
    stored = sum(codec.shape.count * codec.expert_bytes for codec in codecs)
    served = as_made_for(traits, manifest.engine, target)
    return {
        "format": format.name,
        "target": target if format.kernel_ready else None,
        "tp": max(codec.tp for codec in codecs),
        "schemes": dict(Counter(str(codec.scheme) for codec in codecs)),
        "moe_layers": len(codecs),
        "expert_weights": weights,
        "expert_bytes": stored,
        "bits_per_weight": round(8 * stored / weights, 3),
        "kv_cache": manifest.kv_cache.to_json() if manifest.kv_cache else None,
        "loads_in": [asdict(loader) | {"tp": list(loader.tp)} for loader in loaders(traits, config, tp)],
        "convert_with": serving_flags(traits, target) if format.kernel_ready and target else None,
        "served": served.to_json(traits, tp) if served else None,
        "cautions": cautions(traits, config, manifest.engine),
    }


def traits_of(checkpoint: Checkpoint) -> CheckpointTraits:
    """Return the facts about a checkpoint that the support table is asked about."""
    return CheckpointTraits.of(checkpoint.model_type, checkpoint.format.name, _manifest(checkpoint))


def made_for(checkpoint: Checkpoint) -> tuple[str | None, str | None, int]:
    """Return the engine, the target and the tensor-parallel size that a checkpoint was made for."""
    record = read_record(checkpoint.folder)
    recipe = record.recipe if record else {}
    engine, tp = str(recipe.get("engine")), recipe.get("tp")
    if not isinstance(tp, int) or tp < 1:
        tp = 1
    laid_out_for = checkpoint.format.read_target(CheckpointMetadata(checkpoint.documents, checkpoint.tensors))
    return (engine if engine in ENGINES else None), laid_out_for or recipe.get("target"), tp


def _manifest(checkpoint: Checkpoint, engine: str | None = None) -> OutputManifest:
    codecs = {layer.name: layer.codec for layer in checkpoint.layers}
    linears = {module: linear.scheme for module, linear in checkpoint.linears.items()}
    return OutputManifest(codecs, linears, tensors=checkpoint.tensors, engine=engine, kv_cache=checkpoint.kv_cache)
