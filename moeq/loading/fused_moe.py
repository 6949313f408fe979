"""The public `moeq.FusedMoE`: the runtime's MoE layer, with the ways to build one."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.record import read_record
from moeq.checkpoint.streaming import open_streaming
from moeq.device import choose_device
from moeq.errors import MoeqError
from moeq.formats.schemes import Scheme
from moeq.loading.block import load_block_parts, routed_only_parts
from moeq.loading.from_codes import experts_from_codes
from moeq.loading.from_floats import GateUpDown, InputScales, Pair, build_experts, build_shared_expert, chosen_scheme
from moeq.loading.layer_options import LayerOptions
from moeq.loading.parallel import parallel_context, parts_of_rank
from moeq.loading.quantize_at_load import QuantizeAtLoad
from moeq.loading.routed import load_for_backend
from moeq.runtime.backends.registry import BackendRequest
from moeq.runtime.expert_stack import ExpertStack
from moeq.runtime.layer import MoELayer, RoutingFunction


class FusedMoE(MoELayer):
    """One MoE layer for inference. Build it with one of the class methods; the constructor is internal."""

    @classmethod
    def from_checkpoint(
        cls,
        path: str | os.PathLike[str] | Checkpoint,
        layer: int = 0,
        device: str | torch.device | None = None,
        backend: BackendRequest = "auto",
        *,
        revision: str | None = None,
        scheme: str | None = None,
        group_size: int | None = None,
        input_scales: InputScales | None = None,
        count_tokens: bool = False,
        routing_function: RoutingFunction | None = None,
        routed_only: bool = False,
        tp: int = 1,
        ep: int = 1,
        dispatch: str | None = None,
        capacity: int | None = None,
        placement: Sequence[Sequence[int]] | None = None,
        group: "torch.distributed.ProcessGroup | None" = None,
        reduce_results: bool = True,
        rank: int | None = None,
        cut_shared: bool = False,
    ) -> "FusedMoE":
        """Load one MoE layer from a folder or a Hub id, in any format and layout. Only that layer's bytes are read.

        layer             the decoder layer, counted from 0
        device            by default the current GPU, if there is one
        backend           "auto", "torch", "triton", "cpu" or "aiter"
        revision          a branch, tag or commit on the Hub
        scheme            quantizes 16-bit routed experts by nearest rounding as they are read
        group_size        with `scheme`, as in `from_tensors`
        input_scales      with `scheme`, as in `from_tensors`
        count_tokens      keeps each expert's number of tokens in `expert_counts`
        routing_function  maps (x, logits) to (ids, weights), in place of the router's choice
        routed_only       loads no router and no shared expert, for an engine that has its own
        tp, ep            the tensor-parallel and expert-parallel sizes, whose product is the number of ranks
        dispatch          how tokens move: "all-reduce" (the default), "all-gather", "all-to-all" or "masked"
        capacity          for "masked", the most tokens that one rank sends to another
        placement         the experts of each expert-parallel rank, such as `moeq.balance` gives
        group             the process group, if not the default one
        reduce_results    if False, each rank returns its own part of the output, for the caller to add up
        rank              with `reduce_results=False`, this rank's number, in place of a process group
        cut_shared        cuts the shared expert's channels among all ranks
        """
        checkpoint = _opened(path, revision)
        if checkpoint.family and checkpoint.family.output_norm:
            raise MoeqError(
                f"{checkpoint.family.name} normalises each expert's output before the weighted sum, which FusedMoE "
                "does not. Load the whole model with `import moeq.hf`, which does."
            )
        device, found = _checked_device(device), checkpoint.layer(layer)
        rounding = QuantizeAtLoad.of(found, scheme, group_size, input_scales)
        parallel = None
        if tp != 1 or ep != 1 or any(option is not None for option in (dispatch, capacity, placement, group, rank)):
            parallel = parallel_context(
                found.shape,
                (rounding or found).scheme,
                tp=tp,
                ep=ep,
                dispatch=dispatch,
                capacity=capacity,
                placement=placement,
                group=group,
                reduce_results=reduce_results,
                rank=rank,
                cut_shared=cut_shared,
            )
        parts = routed_only_parts(checkpoint, layer) if routed_only else load_block_parts(checkpoint, layer, device)
        if parallel is not None:
            parts = parts_of_rank(parts, parallel)
        return cls(
            load_for_backend(checkpoint, layer, device, backend, parallel, rounding),
            parts.router,
            parts.shared,
            parts.shared_gate,
            backend,
            shared_weight=parts.shared_weight,
            fuse_shared=parts.fuse_shared,
            before=parts.before,
            after=parts.after,
            routing_function=routing_function,
            parallel=parallel,
            count_tokens=count_tokens,
        )

    @staticmethod
    def calibration_counts(
        path: str | os.PathLike[str] | Checkpoint, layer: int = 0, *, revision: str | None = None
    ) -> Tensor:
        """Return the tokens, int64 [E], that each of a layer's experts got in calibration. No weight is read."""
        checkpoint = _opened(path, revision)
        found, record = checkpoint.layer(layer), read_record(checkpoint.folder)
        counts = None if record is None else (record.expert_counts or {}).get(found.name)
        if counts is None or len(counts) != found.shape.count:
            raise MoeqError(
                f"{checkpoint.location.model} records no counts for the {found.shape.count} experts of {found.name}. "
                "Quantize it with a calibrated method such as gptq, or count your own tokens with count_tokens=True."
            )
        return torch.tensor(counts, dtype=torch.int64)

    @classmethod
    def from_tensors(
        cls,
        gate: Tensor | None,
        up: Tensor,
        down: Tensor,
        *,
        biases: GateUpDown | None = None,
        scheme: str | None = None,
        group_size: int | None = None,
        input_scales: InputScales | None = None,
        smooth_scales: Pair = (None, None),
        **options: Any,
    ) -> "FusedMoE":
        """Build a layer from float weights, on their device: gate and up [E, I, H], and down [E, H, I].

        gate           None for experts with no gate, whose activation is applied to up
        biases         of gate, up and down
        scheme         quantizes the weights by nearest rounding; without it they stay as they are
        group_size     the weights in a row that share a scale, or 0 for the whole row
        input_scales   static scales of x and of down's input: two numbers, or two tensors [E] of each expert's own
        smooth_scales  factors on each expert's x [E, H] and on its down's input [E, I], or None for either
        options        the fields of `LayerOptions`: the activation, router, shared expert and backend
        """
        layer = LayerOptions(**options)
        chosen = chosen_scheme(scheme, group_size, input_scales)
        routed = build_experts((gate, up, down), biases, chosen, layer.build_activation(), input_scales, smooth_scales)
        return cls._around(routed, layer, chosen)

    @classmethod
    def from_quantized(
        cls,
        w13: Tensor,
        w13_scale: Tensor | None,
        w2: Tensor,
        w2_scale: Tensor | None,
        *,
        scheme: str,
        group_size: int | None = None,
        global_scales: Pair = (None, None),
        input_scales: InputScales | None = None,
        smooth_scales: Pair = (None, None),
        biases: Pair = (None, None),
        **options: Any,
    ) -> "FusedMoE":
        """Build a layer from codes and scales in plain order, on their device: w13 [E, 2I, H] and w2 [E, H, I].

        Nothing is rounded. The other keywords are those of `from_tensors`.

        w13, w2              codes in their own dtype or uint8, gate's rows first; the first of two is the low nibble
        w13_scale, w2_scale  [E, row blocks, column blocks], as floats, or as uint8 for E8M0 and E4M3
        global_scales        for NVFP4: w13's [E] or [E, 2], and w2's [E]
        biases               w13's [E, 2I] and w2's [E, H]
        smooth_scales        as in `from_tensors`, for weights that are already divided by them
        """
        layer = LayerOptions(**options)
        chosen = chosen_scheme(scheme, group_size, input_scales)
        if chosen is None:
            raise MoeqError("Codes need their scheme, such as scheme='fp8-block'.")
        codes, scales = (w13, w2), (w13_scale, w2_scale)
        routed = experts_from_codes(
            codes, scales, global_scales, biases, chosen, layer.build_activation(), input_scales, smooth_scales
        )
        return cls._around(routed, layer, chosen)

    @classmethod
    def _around(cls, routed: ExpertStack, layer: LayerOptions, scheme: Scheme | None) -> "FusedMoE":
        """Return the layer around some routed experts, whose `scheme` a shared expert may take."""
        router, shared = layer.build_router(routed), None
        if layer.shared is not None:
            shared = build_shared_expert(layer.shared, routed, scheme if layer.quantize_shared else None)
        moe = cls(
            routed,
            router,
            shared,
            layer.build_shared_gate(routed),
            layer.backend,
            expert_map=layer.expert_map,
            routing_function=layer.routing_function,
            count_tokens=layer.count_tokens,
        )
        return moe.to(routed.device)


def _opened(path: str | os.PathLike[str] | Checkpoint, revision: str | None) -> Checkpoint:
    return path if isinstance(path, Checkpoint) else open_streaming(os.fspath(path), revision)


def _checked_device(requested: str | torch.device | None) -> torch.device:
    """Return the device for a layer, after checking that this machine has it."""
    if requested is None or requested == "auto":
        # Only the type is taken, so that the layer is on the GPU that the caller's `torch.cuda.set_device` chose.
        return torch.device(torch.device(choose_device("auto")).type)
    try:
        device = torch.device(requested)
    except RuntimeError:
        raise MoeqError(f"Unknown device {requested!r}. Use 'cpu', 'cuda' or 'cuda:N'.") from None
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise MoeqError(f"There is no GPU {device} on this machine. Use device='cpu'.")
    return device
