"""What a plan will write or has written."""

import json
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from moeq.checkpoint.reader import CONFIG
from moeq.engines import CheckpointTraits, cautions, loaders, serving_flags
from moeq.formats.checkpoints.base import CheckpointFormat, OutputManifest
from moeq.formats.checkpoints.native import Native
from moeq.json_types import Json
from moeq.pipeline.plan import Plan


def describe_experts(
    config: Json, format: CheckpointFormat, manifest: OutputManifest, target: str | None, tp: int
) -> Json:
    """Returns the part that `inspect` and a run's summary have in common. `tp` is the size that it was made for."""
    traits = CheckpointTraits.of(str(config.get("model_type")), format.name, manifest)
    codecs = manifest.layers.values()
    weights = sum(codec.shape.count * codec.shape.weights_each for codec in codecs)
    stored = sum(codec.shape.count * codec.expert_bytes for codec in codecs)
    return {
        "format": format.name,
        "target": target,
        "tp": max(codec.tp for codec in codecs),
        "schemes": dict(Counter(str(codec.scheme) for codec in codecs)),
        "moe_layers": len(codecs),
        "expert_weights": weights,
        "expert_bytes": stored,
        "bits_per_weight": round(8 * stored / weights, 3),
        "loads_in": [asdict(one) | {"tp": list(one.tp)} for one in loaders(traits, config, manifest.engine, tp)],
        "convert_with": target and serving_flags(traits, target),
        "cautions": cautions(traits, config, manifest.engine),
    }


def summarize(plan: Plan, output: Path) -> Json:
    source, config = plan.source, json.loads(plan.documents[CONFIG])
    target = plan.format.target if isinstance(plan.format, Native) else None
    return {
        "output": str(output),
        "source": source.location.model,
        "revision": source.location.revision,
        "scheme": plan.scheme_name,
        "method": None if plan.lossless else plan.recipe.chosen_method,
        **describe_experts(config, plan.format, plan.manifest, target.name if target else None, plan.recipe.tp),
        "source_bytes": source.nbytes,
        "output_bytes": sum(shard.size for shard in plan.shards),
        "shards": len(plan.shards),
        "widened_modules": sum(module not in plan.manifest.linears for module in source.linears),
    }
