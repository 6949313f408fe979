"""The summary that `quantize` and `convert` return: what a plan will write or has written."""

import json
from pathlib import Path

from moeq.checkpoint.reader import CONFIG
from moeq.inspection import describe_experts
from moeq.json_types import Json
from moeq.pipeline.plan import Plan


def summarize(plan: Plan, output: Path) -> Json:
    source, config = plan.source, json.loads(plan.documents[CONFIG])
    target = plan.format.target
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
