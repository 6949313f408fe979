"""The summary that `quantize` and `convert` return: what a plan will write or has written."""

import json
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from statistics import mode

from moeq.checkpoint.reader import CONFIG
from moeq.engines import CheckpointTraits, Loader, as_made_for, cautions, loaders, serving_flags
from moeq.engines.serve_command import usual_loader
from moeq.formats.checkpoints.base import CheckpointFormat
from moeq.formats.checkpoints.output_manifest import OutputManifest
from moeq.json_types import Json
from moeq.pipeline.plan import Plan, tensor_bytes


def summarize(plan: Plan, output: Path) -> Json:
    """Return a plan's schemes, sizes and loaders. `scheme` is the one that most layers have."""
    job, source = plan.job, plan.job.source
    return {
        "output": str(output),
        "source": source.location.model,
        "revision": source.location.revision,
        "scheme": mode(scheme.name for scheme in job.schemes.values()),
        "method": None if job.lossless else job.recipe.chosen_method,
        **describe_planned_experts(plan),
        "source_bytes": source.nbytes,
        "output_bytes": sum(shard.size for shard in plan.shards),
        "output_tensor_bytes": tensor_bytes(job),
        "shards": len(plan.shards),
        "linears": dict(Counter(map(str, plan.manifest.linears.values()))),
        "skipped_modules": job.skipped_modules,
        "widened_modules": len(source.linears.keys() - plan.manifest.linears.keys()),
        "up_to_date": False,
        "left_behind": source.side_files.left_behind,
    }


def describe_planned_experts(plan: Plan) -> Json:
    """Return the schemes and sizes of a plan's experts, and the engines that will load them."""
    job, config = plan.job, json.loads(plan.documents[CONFIG])
    return describe_experts(config, job.format, plan.manifest, job.kernel_target or job.recipe.target, job.recipe.tp)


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
    serve_with = usual_loader(traits, config, manifest.engine, target, tp)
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
        "loads_in": [_loader_json(loader) for loader in loaders(traits, config, tp)],
        "serve_with": _loader_json(serve_with) if serve_with else None,
        "convert_with": serving_flags(traits, target) if format.kernel_ready and target else None,
        "served": served.to_json(traits, tp) if served else None,
        "cautions": cautions(traits, config, manifest.engine),
    }


def _loader_json(loader: Loader) -> Json:
    return asdict(loader) | {"tp": list(loader.tp)}
