"""vLLM's parallel config, put as the keywords by which `FusedMoE.from_checkpoint` shares a layer among ranks."""

from typing import Any

from vllm.model_executor.layers.fused_moe import RoutedExperts

from moeq.checkpoint.layers import Layer
from moeq.errors import MoeqError
from moeq.formats.moe import channel_blocks


def sharding_for(layer: RoutedExperts, source: Layer) -> dict[str, Any]:
    """Return the keywords for this rank's share of a layer.

    Every rank sees every token and vLLM sums their outputs, so any partition is right. Where the scheme's blocks are
    too few for vLLM's tensor-parallel size, the ranks share out the experts as well.
    """
    parallel = layer.moe_config.moe_parallel_config
    if parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels:
        raise MoeqError(
            f"moeq's experts do not run behind --all2all-backend {parallel.all2all_backend}. Leave it out, or write "
            "a standard checkpoint with `moeq convert --engine vllm`."
        )
    world_size = parallel.tp_size * parallel.ep_size
    if world_size == 1:
        return {}
    blocks = channel_blocks(source.shape.intermediate, source.scheme)
    tp = max(size for size in range(1, min(blocks, parallel.tp_size) + 1) if parallel.tp_size % size == 0)
    ep, rank = world_size // tp, parallel.ep_rank * parallel.tp_size + parallel.tp_rank
    placement = None
    if layer.expert_placement_strategy == "round_robin":
        placement = [range(ep_rank, source.shape.count, ep) for ep_rank in range(ep)]
    return {"tp": tp, "ep": ep, "rank": rank, "placement": placement, "reduce_results": False}
