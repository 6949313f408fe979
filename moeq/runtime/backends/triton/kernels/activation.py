"""Device functions for the activation between the two matmuls, such as SwiGLU."""

import triton
import triton.language as tl

from moeq.runtime.backends.triton import weight_format
from moeq.runtime.backends.triton.arch.intrinsics import logistic_exp2

SUPPORTED_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu2", "relu", "situ")
"""The values of `Activation.function` that `activate` implements."""

HALF_SLAB = tl.constexpr(weight_format.HALF_SLAB)
KEEP_NAN = tl.constexpr(tl.PropagateNan.ALL)
LOG2_E = tl.constexpr(1.4426950408889634)
SQRT_8_OVER_PI = tl.constexpr(1.5957691216057308)
GELU_CUBIC = tl.constexpr(0.044715)
TANH_SERIES_BELOW = tl.constexpr(0.06)
"""The size under which tanh is computed by its series, because the sigmoid would lose the argument's digits."""


@triton.jit
def activate(x, ACTIVATION: tl.constexpr, GATED: tl.constexpr, CAPS: tl.constexpr):
    """Apply the activation to float32 [M, N], which gives [M, N / 2] if it is GATED and [M, N] if not.

    In a gated tile, eight channels of gate and eight of up take turns.
    """
    if GATED:
        M: tl.constexpr = x.shape[0]
        N: tl.constexpr = x.shape[1] // 2
        gate, up = x.reshape(M, N // HALF_SLAB, 2, HALF_SLAB).permute(0, 1, 3, 2).reshape(M, N, 2).split()
        if ACTIVATION.up_softcap is not None:
            up = _softcap(up, ACTIVATION.up_softcap, CAPS)
        if ACTIVATION.limit is None:
            gate = _nonlinearity(gate, ACTIVATION, CAPS)
        else:
            LIMIT: tl.constexpr = 1.0 * ACTIVATION.limit  # a float, even if it was given as an int
            up = tl.clamp(up, -LIMIT, LIMIT, KEEP_NAN)
            if ACTIVATION.limit_after:
                gate = tl.minimum(_nonlinearity(gate, ACTIVATION, CAPS), LIMIT, KEEP_NAN)
            else:
                gate = _nonlinearity(tl.minimum(gate, LIMIT, KEEP_NAN), ACTIVATION, CAPS)
        if ACTIVATION.up_offset != 0:
            up += ACTIVATION.up_offset
        activated = gate * up
    else:
        activated = _nonlinearity(x, ACTIVATION, CAPS)
    return activated


@triton.jit
def _nonlinearity(x, ACTIVATION: tl.constexpr, CAPS: tl.constexpr):
    """Apply the elementwise function that `ACTIVATION.function` names."""
    if ACTIVATION.function == "silu":
        y = x * _sigmoid(x, ACTIVATION.alpha, CAPS)
    elif ACTIVATION.function == "gelu":
        y = 0.5 * x * (1 + tl.erf(x * 0.5**0.5))
    elif ACTIVATION.function == "gelu_tanh":  # (1 + tanh(z)) / 2 is sigmoid(2 z)
        y = x * _sigmoid(x + x * GELU_CUBIC * x * x, SQRT_8_OVER_PI, CAPS)
    elif ACTIVATION.function == "situ":
        y = _softcap(x, ACTIVATION.alpha, CAPS) * _sigmoid(x, 1.0, CAPS)
    elif ACTIVATION.function == "relu2":
        y = tl.where(x < 0, 0.0, x * x)
    else:
        y = tl.where(x < 0, 0.0, x)
    return y


@triton.jit
def _sigmoid(x, FACTOR: tl.constexpr, CAPS: tl.constexpr):
    """Return sigmoid(FACTOR * x)."""
    return logistic_exp2(x * (FACTOR * -LOG2_E), CAPS)


@triton.jit
def _softcap(x, CAP: tl.constexpr, CAPS: tl.constexpr):
    """Return CAP * tanh(x / CAP)."""
    z = x * (1.0 / CAP)
    return tl.where(tl.abs(z) < TANH_SERIES_BELOW, x * (1 - z * z * (1 / 3)), CAP * (2 * _sigmoid(z, 2.0, CAPS) - 1))
