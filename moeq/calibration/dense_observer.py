"""The observer of what lies outside the routed experts: the inputs of linear modules, and what attention caches."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import partial

import torch
from torch import Tensor

from moeq.calibration.held_out import held_out_rows
from moeq.checkpoint.attention import Attention
from moeq.checkpoint.module_groups import ModuleGroup
from moeq.errors import MoeqError
from moeq.families.roles import OUTPUTS
from moeq.formats.schemes import FP8_PER_TENSOR, Scheme
from moeq.modeling.taps import Taps
from moeq.quantizers.hessian import DAMPING, DOWN_DAMPING, SplitStats, outlier_weights
from moeq.quantizers.rtn import input_scale_for


class DenseObserver:
    """What the calibration text gives the linear modules and the KV cache of one decoder layer, or gives the head."""

    def __init__(self, layer_index: int | None, taps: Taps, hessians: bool) -> None:
        """Prepare to observe a layer, or with None the head. Without `hessians`, only ranges are kept."""
        self.layer_index = layer_index
        self.gives_hessians = hessians
        self.input_scales: Mapping[str, Tensor] = {}
        """The factors [K] by which smoothing multiplies a weight's inputs, by its name, for the caller to set."""
        self._taps = taps
        self._absmaxes: dict[ModuleGroup | Attention, list[Tensor]] = defaultdict(list)
        """For each batch, the absmaxes [K] of a group's input, or those [2] of attention's keys and values."""
        self._rows: dict[ModuleGroup, list[Tensor]] = defaultdict(list)

    def watch_group(self, group: ModuleGroup) -> None:
        """Observe the input that a group's modules share."""
        self._taps.on_input(group.modules[0], partial(self._record_input, group))

    def watch_cache(self, attention: Attention) -> None:
        """Observe the keys and values that an attention module caches."""
        self._taps.on_cache(attention, partial(self._record_cache, attention))

    def release(self) -> None:
        """Free the inputs. The model's taps keep the observer itself alive."""
        self._rows.clear()

    def input_scale(self, group: ModuleGroup, scheme: Scheme) -> Tensor | None:
        """Return the static activation scale [1, 1] of a group's modules, or None if `scheme` has none."""
        if scheme.activations is None or not scheme.static:
            return None
        if group not in self._absmaxes:
            raise MoeqError(
                f"transformers never calls {group} as a module, so its static scale cannot be calibrated. "
                "Give it bf16 or a dynamic scheme under `modules` in a recipe."
            )
        return input_scale_for(self._scaled(group, self._finite_absmaxes(group, str(group))).max(), scheme.activations)

    def hessian_stats(self, group: ModuleGroup) -> SplitStats | None:
        """Return the statistics of a group's inputs, or None if none were kept.

        As in an expert, outlier tokens are found where they show: in the input of the block's last projection.
        """
        if group not in self._rows:
            return None
        self._finite_absmaxes(group, str(group))
        rows = self._scaled(group, torch.cat(self._rows[group]).float())
        last = next((other for other in self._rows if _is_output_of(other, group)), group)
        norms = torch.cat([torch.linalg.vector_norm(batch.float(), dim=1) for batch in self._rows[last]])
        ones = rows.new_ones(len(rows))
        weights = outlier_weights(norms) if len(norms) == len(rows) else ones
        damping = DOWN_DAMPING if _is_output_of(group, group) else DAMPING
        return SplitStats.of(rows, ones, weights, held_out_rows(len(rows), rows.device), damping)

    def cache_scale(self, attention: Attention, operand: str) -> float:
        """Return the FP8 scale of an attention module's "k" or "v". A latent cache is one vector, with one scale."""
        if attention not in self._absmaxes:
            raise MoeqError(
                f"transformers keeps no KV cache for {attention.name}, so moeq cannot measure one. "
                "Leave out --kv-cache."
            )
        absmaxes = self._finite_absmaxes(attention, attention.name)
        absmax = (absmaxes if attention.is_latent else absmaxes[:, "kv".index(operand)]).max()
        return float(input_scale_for(absmax, FP8_PER_TENSOR))

    def _scaled(self, group: ModuleGroup, rows: Tensor) -> Tensor:
        scales = self.input_scales.get(f"{group.modules[0]}.weight")
        return rows if scales is None else rows * scales.to(rows.device)

    def _record_input(self, group: ModuleGroup, x: Tensor) -> Tensor:
        self._absmaxes[group].append(x.abs().amax(0).float() if len(x) else x.new_zeros(x.shape[1]).float())
        if self.gives_hessians and x.shape[1] == group.shapes[0][1]:
            self._rows[group].append(x.bfloat16())
        return x

    def _record_cache(self, attention: Attention, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        self._absmaxes[attention].append(torch.stack([_absmax(keys), _absmax(values)]))
        return keys, values

    def _finite_absmaxes(self, observed: ModuleGroup | Attention, name: str) -> Tensor:
        absmaxes = torch.stack(self._absmaxes[observed])
        if not absmaxes.isfinite().all():
            raise MoeqError(
                f"The source's own activations at {name} are NaN or infinite. A weight there or before it is "
                "damaged: fetch or export the model again."
            )
        return absmaxes


def attach_observers(
    taps: Taps, groups: Collection[ModuleGroup], attentions: Collection[Attention], hessians: bool
) -> dict[int | None, DenseObserver]:
    """Return an attached observer for each decoder layer that has any of these, and under None one for the head."""
    indexes = [*(group.layer for group in groups), *(attention.layer_index for attention in attentions)]
    observers = {index: DenseObserver(index, taps, hessians) for index in dict.fromkeys(indexes)}
    for group in groups:
        observers[group.layer].watch_group(group)
    for attention in attentions:
        observers[attention.layer_index].watch_cache(attention)
    return observers


def _is_output_of(candidate: ModuleGroup, group: ModuleGroup) -> bool:
    """Return whether `candidate` is the last projection of the attention or MLP block that holds `group`."""
    block, _, leaf = candidate.modules[0].rpartition(".")
    return leaf in OUTPUTS and block == group.modules[0].rpartition(".")[0]


def _absmax(x: Tensor) -> Tensor:
    """Return the largest magnitude as float32. It is 0 for an empty tensor, such as MLA's rotary part may be."""
    return (x.abs().max() if x.numel() else x.new_zeros(())).float()
