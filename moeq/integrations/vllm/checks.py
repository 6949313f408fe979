"""Checks that a layer that vLLM builds is the one whose experts moeq would run in its place."""

from vllm.model_executor.layers.fused_moe import RoutedExperts

from moeq.checkpoint.layers import Layer
from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError
from moeq.families import activation_of, routing_of
from moeq.formats.moe import Activation

USE_STANDARD = "Write a standard checkpoint with `moeq convert --engine vllm`, and serve it without moeq's plug-in."


def check_layer(layer: RoutedExperts, checkpoint: Checkpoint, source: Layer) -> None:
    """Refuse a layer that vLLM sizes or computes otherwise than moeq reads it from the checkpoint."""
    config, shape = layer.moe_config, source.shape
    if config.is_lora_enabled or config.moe_parallel_config.enable_eplb:
        raise MoeqError(f"moeq's experts take neither --enable-lora nor --enable-eplb. {USE_STANDARD}")
    routing = routing_of(checkpoint.config, source.index)
    theirs_and_ours: dict[str, tuple[object, object]] = {
        "the number of experts": (config.num_experts + layer.expert_map_manager.num_fused_shared_experts, shape.count),
        "the hidden size": (config.hidden_dim, shape.hidden),
        "whether experts have a gate": (config.is_act_and_mul, shape.gated),
        "whether the router weights their inputs": (
            layer.apply_router_weight_on_input,
            routing is not None and routing.weight_on_input,
        ),
    }
    if checkpoint.family is None:  # a listed family's activation is tested against transformers
        theirs_and_ours["the activation"] = _activation(layer), activation_of(checkpoint.config, source.index)
    for what, (theirs, ours) in theirs_and_ours.items():
        if theirs != ours:
            raise MoeqError(f"For {source.name}, vLLM takes {what} as {theirs}, and moeq as {ours}. {USE_STANDARD}")


def _activation(layer: RoutedExperts) -> Activation:
    """Return a layer's activation as moeq describes one. A function that only vLLM has keeps vLLM's name."""
    function = layer.activation.value.removesuffix("_no_mul")
    return Activation(function, layer.swiglu_alpha or 1.0, layer.swiglu_limit, up_offset=layer.swiglu_beta or 0.0)
