"""The check that FusedMoE computes what the model's own experts do, before anything is measured through it.

config.json does not always name a model's activation, and no header says how gate and up lie in a fused tensor.
So the first expert of each layer runs both ways, on inputs from well inside to far beyond any clamp or soft cap.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from moeq.checkpoint.discovery import EXPERT_NUMBER
from moeq.checkpoint.layers import Layer
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import TORCH_DTYPES, as_tensor, load_experts, load_tensor
from moeq.modeling import adapter
from moeq.modeling.adapter import quiet
from moeq.modeling.config import QUANTIZATION_KEYS, language_model_class, plain_config
from moeq.modeling.failures import WITHOUT_THE_MODEL, ExpertsMismatch, unsupported_on_failure
from moeq.modeling.meta_model import set_tensor
from moeq.modeling.packed_experts import float_weights, load_packed_experts
from moeq.modeling.replace_experts import TransformersBlock, find_blocks
from moeq.runtime.backends.registry import VERIFY_BACKENDS

PROBE_RMS = (0.25, 1.0, 4.0, 16.0, 64.0)
"""The root mean square of `up`'s output, for each group of probe tokens."""
TOKENS_PER_RMS = 8
"""The number of probe tokens in each group."""


@torch.no_grad()
def check_experts(checkpoint: Checkpoint) -> None:
    """Raise unless FusedMoE and the model's own experts agree in every layer, to within float32's rounding."""
    with quiet(), unsupported_on_failure(checkpoint, "run the experts of"):
        model_class, config = language_model_class(plain_config(checkpoint))
        model = adapter.empty_model(model_class, config, torch.float32)
        loader = adapter.WeightLoader(model, torch.float32)
        for block in find_blocks(model, checkpoint):
            error = relative_error(checkpoint, block, loader)
            if error > rounding_bound(block.layer):
                raise ExpertsMismatch(
                    f"moeq's experts at {block.layer.name} are {error:,.3%} off the model's own "
                    f"{type(block.experts).__name__}, so it would run another model. It has the activation or the "
                    f"order of gate and up wrong for model_type {checkpoint.model_type!r}: docs/families.md says how "
                    f"to add a family. {WITHOUT_THE_MODEL}"
                )
            block.experts.to("meta")


def rounding_bound(layer: Layer) -> float:
    """Return the relative error by which two float32 evaluations of one expert may differ.

    A sum of n terms, in any order, is off by at most n half-epsilons. Each side sums H terms, and then I.
    """
    return (layer.shape.hidden + layer.shape.intermediate) * torch.finfo(torch.float32).eps


def relative_error(checkpoint: Checkpoint, block: TransformersBlock, loader: adapter.WeightLoader) -> float:
    """Return how far FusedMoE's first expert is from the model's own, in the worst group of probe tokens."""
    layer = block.layer
    adapter.move_output_norm(block.experts, nn.Module())  # the model goes on applying that itself
    stacked = load_experts(checkpoint, layer, [0])
    weights, biases = float_weights(stacked.map(lambda part: part[0]), layer.scheme)
    _set_weights(block.experts, weights, {name: bias[:, 0] for name, bias in biases.items()})
    if not layer.is_quantized and not any(key in checkpoint.config for key in QUANTIZATION_KEYS):
        loader.load(_stored_first_expert(checkpoint, layer))  # transformers' own reading replaces ours

    x, topk_ids, topk_weights = _probe(weights["up"])
    weight_on_input = adapter.has_weight_on_input(block.module)
    ours = load_packed_experts(
        checkpoint,
        layer,
        "cpu",
        weight_on_input=weight_on_input,
        backend=VERIFY_BACKENDS,
        weights=stacked,
        scheme=replace(layer.scheme, activations=None),
    )
    own = adapter.eager_forward(block.experts)
    expected = own(x * topk_weights) if weight_on_input else own(x, topk_ids, topk_weights)
    expected = expected.reshape(len(PROBE_RMS), -1).double()
    found = ours(x, topk_ids, topk_weights).reshape(len(PROBE_RMS), -1).double()
    if not expected.isfinite().all() or torch.equal(found, expected):  # a damaged weight is reported by its name later
        return 0.0
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
    return float(errors.nan_to_num(nan=math.inf, posinf=math.inf).max())


def _set_weights(experts: nn.Module, weights: dict[str, Tensor], biases: dict[str, Tensor]) -> None:
    """Make transformers' `experts` a stack of the one expert that has these weights and biases."""
    parameters = adapter.expert_parameters(experts, weights, biases)
    for name in experts.state_dict():
        if name not in parameters:
            raise ExpertsMismatch(f"{type(experts).__name__} has a {name}, and FusedMoE has none. {WITHOUT_THE_MODEL}")
        set_tensor(experts, name, parameters[name].contiguous())


def first_of_second_bank(checkpoint: Checkpoint, layer: Layer) -> list[str]:
    """Return the tensors of the expert that is numbered after a layer's last, as ERNIE-4.5-VL's for images are."""
    return [name for name in checkpoint.others if name.startswith(f"{layer.name}.experts.{layer.shape.count}.")]


def _stored_first_expert(checkpoint: Checkpoint, layer: Layer) -> dict[str, Tensor]:
    """Return the first expert's share of the layer's unquantized tensors, by name, just as the files have it.

    The first of a second bank comes too, since transformers splits the experts that it is given between the banks.
    """
    tensors = {name: load_tensor(checkpoint, name) for name in first_of_second_bank(checkpoint, layer)}
    for name, stored in layer.codec.tensors(layer.name).items():
        number = EXPERT_NUMBER.search(name)
        if number is None or int(number[1]) == 0:
            experts_held = 1 if number else layer.shape.count
            data = as_tensor(checkpoint.read(name, length=stored.nbytes // experts_held))
            tensors[name] = data.view(TORCH_DTYPES[stored.dtype]).view(-1, *stored.shape[1:])
    return tensors


def _probe(up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return random tokens [T, H] of each `PROBE_RMS`, and top-k ids and weights [T, 1] for the first expert."""
    generator = torch.Generator().manual_seed(0)
    rms = torch.tensor(PROBE_RMS).repeat_interleave(TOKENS_PER_RMS)[:, None]
    row_norm = float(up.double().square().sum(1).mean().sqrt()) or 1.0
    x = torch.randn(len(rms), up.shape[1], generator=generator) * rms / row_norm
    topk_weights = 0.5 + torch.rand(len(rms), 1, generator=generator)
    return x, torch.zeros_like(rms, dtype=torch.long), topk_weights
