"""The ways in which configs describe routing and activation. Each reads one layer's settings."""

from dataclasses import replace

from moeq.errors import MoeqError
from moeq.families.config import Settings
from moeq.formats.moe import Activation, Routing

ACTIVATIONS = {
    "silu": Activation("silu"),
    "swish": Activation("silu"),
    "quick_gelu": Activation("silu", alpha=1.702),
    "gelu": Activation("gelu"),
    "gelu_new": Activation("gelu_tanh"),
    "gelu_pytorch_tanh": Activation("gelu_tanh"),
    "relu": Activation("relu"),
    "relu2": Activation("relu2"),
    "situ": Activation("situ"),
}
"""By transformers' names."""


def softmax(settings: Settings) -> Routing:
    """Renormalising the k best of a softmax is the same as a softmax over the k best logits."""
    return Routing(settings.integer("num_experts_per_tok"))


def raw_softmax(settings: Settings) -> Routing:
    return replace(softmax(settings), renormalize=False)


def optional_softmax(settings: Settings) -> Routing:
    return replace(softmax(settings), renormalize=settings.flag("norm_topk_prob", False))


def sigmoid(settings: Settings) -> Routing:
    return replace(softmax(settings), scoring="sigmoid", scale=settings.number("routed_scaling_factor", 1.0))


def optional_sigmoid(settings: Settings) -> Routing:
    return replace(sigmoid(settings), renormalize=settings.flag("norm_topk_prob", True))


def grouped(settings: Settings) -> Routing:
    groups, kept = settings.integer("n_group", 1), settings.integer("topk_group", 1)
    rule = replace(optional_sigmoid(settings), scoring=settings.text("scoring_func", "sigmoid"))
    return replace(rule, groups=groups, top_groups=kept) if kept < groups else rule


def grouped_softmax(settings: Settings) -> Routing:
    return replace(grouped(settings), scoring="softmax", renormalize=True)


def deepseek_v2(settings: Settings) -> Routing:
    method = settings.text("topk_method", "greedy")
    if method == "greedy":
        return replace(grouped(settings), groups=1, top_groups=1)
    return replace(grouped(settings), group_best=1 if method == "group_limited_greedy" else 2)


def deepseek_v4(settings: Settings) -> Routing:
    early = settings.layer < settings.integer("num_hash_layers", 0)
    hashed = settings.text("mlp_layer_types", "hash_moe" if early else "moe") == "hash_moe"
    scoring = settings.text("scoring_func", "sqrtsoftplus")
    return replace(sigmoid(settings), scoring=scoring, variant="hash" if hashed else "plain")


def llama4(settings: Settings) -> Routing:
    return replace(raw_softmax(settings), scoring="sigmoid", weight_on_input=True)


def dbrx(settings: Settings) -> Routing:
    power = settings.number("moe_normalize_expert_weights", 0.0)
    if power in (0, 1):
        return replace(softmax(settings), renormalize=bool(power))
    return replace(raw_softmax(settings), variant="p-norm", constant=power)


def phi(settings: Settings) -> Routing:
    return Routing(2, renormalize=False, variant="sparse-mixer", constant=settings.number("router_jitter_noise", 0.01))


def gemma(settings: Settings) -> Routing:
    return replace(softmax(settings), variant="normed", constant=settings.number("rms_norm_eps", 1e-6))


def longcat(settings: Settings) -> Routing:
    return replace(raw_softmax(settings), scale=settings.number("routed_scaling_factor"))


def inkling(settings: Settings) -> Routing:
    return replace(sigmoid(settings), variant="with-shared")


def cohere_shared_weight(settings: Settings) -> float:
    averaged = settings.text("shared_expert_combination_strategy", "average") == "average"
    return 0.5 if averaged and settings.integer("n_shared_experts", 0) else 1.0


def cohere(settings: Settings) -> Routing:
    scoring = settings.text("scoring_func", "softmax")
    renormalize = scoring == "softmax" or settings.flag("norm_topk_prob", True)
    return replace(softmax(settings), scoring=scoring, renormalize=renormalize, scale=cohere_shared_weight(settings))


def named(settings: Settings) -> Activation:
    given = settings.get("hidden_act") or "silu"
    name = given.get("name", "silu") if isinstance(given, dict) else given
    if not isinstance(name, str) or name not in ACTIVATIONS:
        raise MoeqError(f"config.json names the activation {name!r}. moeq can run only {', '.join(ACTIVATIONS)}.")
    activation = ACTIVATIONS[name]
    if activation.function != "situ":
        return activation
    beta, softcap = settings.number("activation_situ_beta", 0.0), settings.number("activation_situ_linear_beta", 0.0)
    return replace(activation, alpha=beta or 1.0, up_softcap=softcap or None)


def clamped(settings: Settings) -> Activation:
    return replace(named(settings), limit=settings.number("swiglu_limit", 0.0) or None)


def clamped_with_offset(settings: Settings) -> Activation:
    """These configs say silu, or a name of their own, in hidden_act, and the models do not read it."""
    return Activation("silu", settings.number("swiglu_alpha", 1.702), settings.number("swiglu_limit", 7.0), up_offset=1)


def clamped_after(settings: Settings, key: str = "swiglu_limits") -> Activation:
    limit = settings.number(key, 0.0) or None
    return replace(named(settings), limit=limit, limit_after=limit is not None)


def shared_clamped_after(settings: Settings) -> Activation:
    return clamped_after(settings, "swiglu_limits_shared")
