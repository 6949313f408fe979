"""When each of a plan's tasks can run: at once, or after calibration has been through its layer."""

from collections import defaultdict
from typing import NamedTuple

from moeq.pipeline.plan import Plan
from moeq.pipeline.tasks import CopyTask, ExpertTask, LinearsTask, MeasuredScaleTask


class Stages(NamedTuple):
    """The numbers of a plan's tasks, by what they wait for."""

    at_once: list[int]
    experts: dict[str, list[int]]
    """The routed experts of each calibrated layer, by its name."""
    beside_experts: dict[str, list[int]]
    """The other tensors in the decoder layer of each smoothed one. Any may be its norm, or read that."""
    dense: dict[int | None, list[int]]
    """The calibrated linears and KV-cache scales of each decoder layer by its index, and under None of the head."""


def stages_of(plan: Plan) -> Stages:
    """Sort a plan's tasks into their stages."""
    job, stages = plan.job, Stages([], defaultdict(list), defaultdict(list), defaultdict(list))
    experts, groups = job.calibrated_schemes, job.calibrated_groups
    prefixes = {layer.decoder_prefix: layer.name for layer in job.source.layers if layer.name in plan.smoothed}

    def smoothed_layer(task: CopyTask | LinearsTask) -> str | None:
        name = task.name if isinstance(task, CopyTask) else task.group.modules[0]
        return next((layer for prefix, layer in prefixes.items() if name.startswith(prefix)), None)

    for number, task in enumerate(plan.tasks):
        if isinstance(task, ExpertTask) and task.layer.name in experts:
            stages.experts[task.layer.name].append(number)
        elif isinstance(task, LinearsTask) and task.group in groups:
            stages.dense[task.group.layer].append(number)
        elif isinstance(task, MeasuredScaleTask):
            stages.dense[task.attention.layer_index].append(number)
        elif isinstance(task, CopyTask | LinearsTask) and (layer := smoothed_layer(task)):
            stages.beside_experts[layer].append(number)
        else:
            stages.at_once.append(number)
    return stages
