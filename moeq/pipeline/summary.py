"""The summary that `quantize` and `convert` return: what a plan will write or has written."""

import json
from collections import Counter
from pathlib import Path
from statistics import mode

from moeq.checkpoint.reader import CONFIG
from moeq.inspection import describe_experts
from moeq.json_types import Json
from moeq.pipeline.plan import Plan


def summarize(plan: Plan, output: Path) -> Json:
    """Return a plan's schemes, sizes and loaders. `scheme` is the one that most layers have."""
    job, source, config = plan.job, plan.job.source, json.loads(plan.documents[CONFIG])
    return {
        "output": str(output),
        "source": source.location.model,
        "revision": source.location.revision,
        "scheme": mode(scheme.name for scheme in job.schemes.values()),
        "method": None if job.lossless else job.recipe.chosen_method,
        **describe_experts(config, job.format, plan.manifest, job.kernel_target or job.recipe.target, job.recipe.tp),
        "source_bytes": source.nbytes,
        "output_bytes": sum(shard.size for shard in plan.shards),
        "shards": len(plan.shards),
        "linears": dict(Counter(map(str, plan.manifest.linears.values()))),
        "skipped_modules": job.skipped_modules,
        "widened_modules": len(source.linears.keys() - plan.manifest.linears.keys()),
        "up_to_date": False,
        "left_behind": source.side_files.left_behind,
    }
