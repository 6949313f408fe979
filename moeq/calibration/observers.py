"""The observer of a layer's routed experts, which keeps what they read in calibration and gives its statistics."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from moeq.calibration.held_out import held_out_rows
from moeq.checkpoint.smoothed import expert_smoothing
from moeq.checkpoint.smoothing_file import LayerSmoothing
from moeq.formats.schemes import Scheme
from moeq.modeling.layerwise import LayerActivations
from moeq.modeling.source_experts import RoutedTokens, gather_inputs, tokens_by_expert
from moeq.quantizers.hadamard import rotate
from moeq.quantizers.hessian import DAMPING, DOWN_DAMPING, SplitStats, outlier_weights
from moeq.quantizers.rtn import input_scale_for
from moeq.runtime.mlp import ExpertMLP

FEW_TOKENS = 32
"""The number of tokens under which an expert counts as rarely visited."""


class ExpertInputs(NamedTuple):
    """What one expert read, for each of its n tokens."""

    rows: Tensor
    """The input of gate and up [n, H]."""
    down_rows: Tensor
    """The input of down [n, I]."""
    topk_weights: Tensor
    """The factors [n] on the expert's output."""
    outlier_weights: Tensor
    """How much more [n] a token counts for its size. The layer's norm hides that from `rows`, so it is down's."""


class LayerObserver:
    """The inputs of one layer's routed experts: the calibration text's rows, and after them any of first tokens.

    It keeps the rows, from which an expert's Hessians are made when that expert is rounded. All the Hessians of a
    DeepSeek-V3 layer would take 52 GB.
    """

    def __init__(self, activations: LayerActivations, text_rows: int, scheme: Scheme) -> None:
        self.layer = activations.layer
        self.device = activations.x.device
        self.scheme = scheme
        self.smoothing: LayerSmoothing | None = None
        """The layer's transforms, for the caller to set. Hessians and static scales are then the smoothed experts'."""
        self._activations = activations
        self._routed = tokens_by_expert(activations)
        self._text_rows = text_rows
        first_tokens = torch.arange(len(activations.x) - text_rows, device=self.device)
        self._is_held_out = torch.cat([held_out_rows(text_rows, self.device), first_tokens % 2 == 0])
        self._down_inputs: dict[int, Tensor] = {}
        self._gate_up_energies: dict[int, Tensor] = {}
        self._down_energies: dict[int, Tensor] = {}

    @property
    def token_counts(self) -> list[int]:
        """The number of the text's tokens that were routed to each expert."""
        return [int((routed.tokens < self._text_rows).sum()) for routed in self._routed]

    def record(self, index: int, mlp: ExpertMLP, down_input: Tensor) -> None:
        """Keep what is needed of an expert, and of its down's input [n, I]. Threads may record different experts."""
        self._down_inputs[index] = down_input if self.scheme.static else down_input.bfloat16()  # a range is exact
        energies = {name: weight.square().sum(0) for name, weight in mlp.weights.items()}
        self._down_energies[index] = energies.pop("down")
        self._gate_up_energies[index] = torch.stack(list(energies.values())).sum(0)

    def input_energies(self) -> tuple[Tensor, Tensor]:
        """Return the layer's inputs [T, H], and the sums of squares [H] of the columns of all gates and ups."""
        columns = torch.stack([self._gate_up_energies[index] for index in range(self.layer.shape.count)]).sum(0)
        return self._activations.x[~self._is_held_out].float(), columns

    def down_energies(self, index: int) -> tuple[Tensor, Tensor, float]:
        """Return the energies [I] of the inputs of an expert's down and of its columns, and the trust in the former."""
        inputs = self._inputs(index)
        stats = self._stats(index, inputs, inputs.down_rows, DOWN_DAMPING).fitted
        return stats.rows.square().sum(0), self._down_energies[index], stats.shrinkage

    def held_out(self, index: int) -> tuple[Tensor, Tensor]:
        """Return an expert's held-out inputs [n, H], and the factors [n] on its outputs for them."""
        routed = self._routed[index]
        chosen = self._is_held_out[routed.tokens]
        rows, output_weights = gather_inputs(
            self._activations, RoutedTokens(routed.tokens[chosen], routed.slots[chosen])
        )
        return rows, output_weights[:, 0]

    def hessian_stats(self, index: int) -> tuple[SplitStats, SplitStats]:
        """Return the statistics of an expert's inputs as it will be stored: those of gate and up, and those of down."""
        inputs = self._as_stored(index)
        return self._stats(index, inputs, inputs.rows, DAMPING), self._stats(
            index, inputs, inputs.down_rows, DOWN_DAMPING
        )

    def input_scales(self) -> dict[str, Tensor]:
        """Return the static activation scale [1, 1] of each projection, or nothing if the scheme has none.

        They cover all of the layer's experts, since most engines keep only a layer's largest.
        """
        spec = self.scheme.activations
        if spec is None or not spec.static:
            return {}
        absmaxes = [self._absmaxes(index) for index, count in enumerate(self.token_counts) if count]
        if not absmaxes:  # every token went to an expert without weights
            absmaxes = [self._activations.x.abs().max().float().expand(2)]
        gate_up, down = (input_scale_for(absmax, spec) for absmax in torch.stack(absmaxes).amax(0))
        return {"gate": gate_up, "up": gate_up, "down": down}

    def own_input_scales(self, index: int, of_layer: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return an expert's own static scales, none above its layer's. With few tokens it gets those of the layer.

        They cover its first tokens too, whose activations are the largest. Each is rounded to bf16, so that a format
        which stores a multiple of it gives it back exactly.
        """
        scales, spec, routed = dict(of_layer), self.scheme.activations, self._routed[index]
        if spec is not None and scales and (routed.tokens < self._text_rows).sum() >= FEW_TOKENS:
            inputs = self._as_stored(index)
            for name, scale in of_layer.items():
                rows = inputs.down_rows if name == "down" else inputs.rows
                scales[name] = input_scale_for(rows.abs().max(), spec).minimum(scale)
        return {name: scale.bfloat16().float() for name, scale in scales.items()}

    def _absmaxes(self, index: int) -> Tensor:
        """Return the largest magnitudes [2] that the text gives an expert's gate and up, and its down."""
        inputs, in_text = self._as_stored(index), self._routed[index].tokens < self._text_rows
        return torch.stack([inputs.rows[in_text].abs().max(), inputs.down_rows[in_text].abs().max()])

    def _inputs(self, index: int) -> ExpertInputs:
        rows, output_weights = gather_inputs(self._activations, self._routed[index])
        down_rows = self._down_inputs[index].float()
        return ExpertInputs(rows, down_rows, output_weights[:, 0], outlier_weights(down_rows.norm(dim=1)))

    def _as_stored(self, index: int) -> ExpertInputs:
        """Return what an expert would have read after its smoothing and any rotation."""
        inputs = self._inputs(index)
        if self.smoothing is not None:
            transform = expert_smoothing(self.smoothing, index, self.device)
            rows, down_rows = inputs.rows * transform.input_scales, transform.down_inputs(inputs.down_rows)
            inputs = inputs._replace(rows=rows, down_rows=down_rows)
        return inputs._replace(down_rows=rotate(inputs.down_rows, self.scheme.down_rotation))

    def _stats(self, index: int, inputs: ExpertInputs, rows: Tensor, damping: float) -> SplitStats:
        is_held_out = self._is_held_out[self._routed[index].tokens]
        return SplitStats.of(rows, inputs.topk_weights, inputs.outlier_weights, is_held_out, damping)
