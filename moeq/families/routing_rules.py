"""The rules that read a layer's routing from its config. Each family's row names one."""

from dataclasses import replace

from moeq.families.config import LayerConfig
from moeq.formats.moe import Routing


def softmax(config: LayerConfig) -> Routing:
    """Return softmax routing with the top-k weights renormalized, which equals a softmax over the top-k logits."""
    return Routing(config.integer("num_experts_per_tok"))


def raw_softmax(config: LayerConfig) -> Routing:
    """Return softmax routing that does not renormalize the top-k weights."""
    return replace(softmax(config), renormalize=False)


def optional_softmax(config: LayerConfig) -> Routing:
    """Return softmax routing that renormalizes the top-k weights only if `norm_topk_prob` is set."""
    return replace(softmax(config), renormalize=config.flag("norm_topk_prob", False))


def sigmoid(config: LayerConfig) -> Routing:
    """Return sigmoid routing, with the top-k weights renormalized and then scaled by `routed_scaling_factor`."""
    return replace(softmax(config), scoring="sigmoid", scale=config.number("routed_scaling_factor", 1.0))


def scaled(config: LayerConfig) -> Routing:
    """Return renormalized and scaled routing, by the scores that `scoring_func` names."""
    return replace(sigmoid(config), scoring=config.text("scoring_func", "sigmoid"))


def optional_sigmoid(config: LayerConfig) -> Routing:
    """Return sigmoid routing that renormalizes the top-k weights unless `norm_topk_prob` is false."""
    return replace(sigmoid(config), renormalize=config.flag("norm_topk_prob", True))


def grouped(config: LayerConfig) -> Routing:
    """Return DeepSeek-V3's grouped top-k routing, which picks from the `topk_group` best of `n_group` groups."""
    groups, top_groups = config.integer("n_group", 1), config.integer("topk_group", 1)
    routing = replace(optional_sigmoid(config), scoring=config.text("scoring_func", "sigmoid"))
    if top_groups < groups:
        return replace(routing, groups=groups, top_groups=top_groups)
    return routing


def grouped_softmax(config: LayerConfig) -> Routing:
    """Return grouped top-k routing that always scores by softmax and renormalizes."""
    return replace(grouped(config), scoring="softmax", renormalize=True)


def deepseek_v2(config: LayerConfig) -> Routing:
    """Return DeepSeek-V2's routing, whose `topk_method` says whether experts are grouped and how a group is scored."""
    method = config.text("topk_method", "greedy")
    if method == "greedy":
        return replace(grouped(config), groups=1, top_groups=1)
    return replace(grouped(config), group_best=1 if method == "group_limited_greedy" else 2)


def deepseek_v4(config: LayerConfig) -> Routing:
    """Return DeepSeek-V4's routing, whose first layers look their experts up by token id."""
    default_type = "hash_moe" if config.layer < config.integer("num_hash_layers", 0) else "moe"
    is_hashed = config.text("mlp_layer_types", default_type) == "hash_moe"
    scoring = config.text("scoring_func", "sqrtsoftplus")
    return replace(sigmoid(config), scoring=scoring, variant="hash" if is_hashed else "plain")


def llama4(config: LayerConfig) -> Routing:
    """Return Llama-4's routing, whose sigmoid scores multiply the experts' inputs instead of their outputs."""
    return replace(raw_softmax(config), scoring="sigmoid", weight_on_input=True)


def dbrx(config: LayerConfig) -> Routing:
    """Return DBRX's routing, which divides the top-k weights by their p-norm."""
    power = config.number("moe_normalize_expert_weights", 0.0)
    if power in (0, 1):
        return replace(softmax(config), renormalize=power == 1)
    return replace(raw_softmax(config), variant="p-norm", norm_order=power)


def phi(config: LayerConfig) -> Routing:
    """Return Phi-MoE's SparseMixer routing, which always picks two experts."""
    return Routing(2, renormalize=False, variant="sparse-mixer", jitter=config.number("router_jitter_noise", 0.01))


def gemma(config: LayerConfig) -> Routing:
    """Return Gemma-4's routing, which puts an RMS norm before the router."""
    return replace(softmax(config), variant="normed", rms_norm_eps=config.number("rms_norm_eps", 1e-6))


def longcat(config: LayerConfig) -> Routing:
    """Return LongCat-Flash's routing: softmax scores that are scaled and not renormalized."""
    return replace(raw_softmax(config), scale=config.number("routed_scaling_factor"))


def inkling(config: LayerConfig) -> Routing:
    """Return Inkling's routing, whose router also weights the shared experts."""
    return replace(sigmoid(config), variant="with-shared")


def cohere(config: LayerConfig) -> Routing:
    """Return Cohere2-MoE's routing, whose output may be averaged with the shared experts'."""
    scoring = config.text("scoring_func", "softmax")
    renormalize = scoring == "softmax" or config.flag("norm_topk_prob", True)
    return replace(softmax(config), scoring=scoring, renormalize=renormalize, scale=cohere_shared_weight(config))


def cohere_shared_weight(config: LayerConfig) -> float:
    """Return the factor on Cohere2-MoE's routed and shared outputs: a half if the two are averaged, and else one."""
    is_averaged = config.text("shared_expert_combination_strategy", "average") == "average"
    return 0.5 if is_averaged and config.integer("n_shared_experts", 0) else 1.0
