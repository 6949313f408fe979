"""One expert in float32: the reference MLP, which the torch backend, calibration and verify all run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from moeq.formats.casts import dequantize
from moeq.formats.moe import Activation
from moeq.formats.schemes import QuantSpec
from moeq.formats.tensor import QuantizedTensor
from moeq.quantizers.hadamard import rotate
from moeq.quantizers.rtn import round_activations
from moeq.runtime.activations import activate


@dataclass(frozen=True)
class ExpertMLP:
    """One expert's float32 weights, which compute down(activate(gate(x), up(x))) in a way that autograd can follow."""

    weights: Mapping[str, Tensor]
    """The matrices [N, K], under `gate` (if there is one), `up` and `down`."""
    biases: Mapping[str, Tensor]
    """The biases [N, 1] of those projections that have one."""
    activation: Activation
    linear: Callable[[Tensor, Tensor, Tensor | None], Tensor] = torch.nn.functional.linear
    """The function that applies a weight [N, K] and a bias [N] to rows [R, K]."""

    @classmethod
    def from_quantized(cls, matrices: Mapping[str, QuantizedTensor[Tensor]], activation: Activation) -> "ExpertMLP":
        """Return the MLP of one expert's dequantized matrices. Those that the caller will not apply may be left out."""
        weights = {name: dequantize(matrix) for name, matrix in matrices.items()}
        biases = {name: matrix.bias for name, matrix in matrices.items() if matrix.bias is not None}
        return cls(weights, biases, activation)

    def project(self, name: str, x: Tensor) -> Tensor:
        """Return the output [R, N] of the projection `name`, for rows [R, K]."""
        bias = self.biases[name][:, 0] if name in self.biases else None
        return self.linear(x, self.weights[name], bias)

    def intermediate(self, x: Tensor) -> Tensor:
        """Return the down projection's input [R, I], for rows [R, H]."""
        gate = self.project("gate", x) if "gate" in self.weights else None
        return activate(gate, self.project("up", x), self.activation)

    def __call__(self, x: Tensor, activations: QuantSpec | None = None, down_rotation: int = 0) -> Tensor:
        """Return the expert's output [R, H], for rows [R, H].

        The inputs of both matmuls are rounded to `activations`, with dynamic scales. `down_rotation` is the size of the
        Hadamard rotation that the `down` weight already has.
        """
        intermediate = rotate(self.intermediate(round_activations(x, activations)), down_rotation)
        return self.project("down", round_activations(intermediate, activations))
