"""The rules that read the experts' activation from a layer's config. Each family's row names one."""

from dataclasses import replace

from moeq.errors import MoeqError
from moeq.families.config import LayerConfig
from moeq.formats.moe import Activation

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
    "swigluoai": Activation("silu", alpha=1.702, limit=7.0, up_offset=1),
}
"""The activations that moeq can run, by the names that configs give them in `hidden_act`."""


class UnknownActivation(MoeqError):
    """The error for an activation that moeq cannot run. Rounding to nearest needs none, and so never raises it."""


def hidden_act(config: LayerConfig) -> Activation:
    """Return the activation that the config's `hidden_act` names, or SiLU if it names none."""
    given = config.get("hidden_act") or "silu"
    name = given.get("name", "silu") if isinstance(given, dict) else given
    if not isinstance(name, str) or name not in ACTIVATIONS:
        raise UnknownActivation(
            f"config.json names the activation {name!r}. moeq can run only {', '.join(ACTIVATIONS)}. "
            "`quantize` with no calibration, and `verify --quick`, work with any."
        )
    activation = ACTIVATIONS[name]
    if activation.up_offset:
        return clamped_with_offset(config)
    if activation.function != "situ":
        return activation
    beta = config.number("activation_situ_beta", 0.0)
    softcap = config.number("activation_situ_linear_beta", 0.0)
    return replace(activation, alpha=beta or 1.0, up_softcap=softcap or None)


def clamped(config: LayerConfig) -> Activation:
    """Return the `hidden_act` activation with its inputs clamped at `swiglu_limit`, if the config sets one."""
    activation = hidden_act(config)
    return replace(activation, limit=config.number("swiglu_limit", 0.0) or activation.limit)


def softcapped(config: LayerConfig) -> Activation:
    """Return Inkling 2's SwiGLU, with soft caps on up and on the gate's linear factor. Its `hidden_act` says silu."""
    return Activation("situ", alpha=config.number("mlp_gate_softcap"), up_softcap=config.number("mlp_up_softcap"))


def silu(_: LayerConfig) -> Activation:
    """Return the SiLU of experts that do not read `hidden_act`."""
    return ACTIVATIONS["silu"]


def squared_relu(_: LayerConfig) -> Activation:
    """Return the squared ReLU of a model whose config names no activation."""
    return ACTIVATIONS["relu2"]


def clamped_with_offset(config: LayerConfig) -> Activation:
    """Return gpt-oss's clamped SwiGLU, which adds one to the up projection.

    Such configs say silu, or a name of their own, in `hidden_act`, and the models do not read it.
    """
    alpha, limit = config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7.0)
    return Activation("silu", alpha=alpha, limit=limit, up_offset=1)


def clamped_after(config: LayerConfig, key: str = "swiglu_limits") -> Activation:
    """Return the `hidden_act` activation with the gate capped after the function, at the layer's limit under `key`."""
    limit = config.number(key, 0.0) or None
    return replace(hidden_act(config), limit=limit, limit_after=limit is not None)


def shared_clamped_after(config: LayerConfig) -> Activation:
    """Return the `clamped_after` activation for shared experts, which have a list of limits of their own."""
    return clamped_after(config, "swiglu_limits_shared")
