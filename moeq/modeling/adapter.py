"""Every call that moeq makes to a private or undocumented part of transformers.

pyproject.toml bounds transformers to the releases that this file works with. `make test` runs with both ends.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.modeling_utils import LoadStateDictConfig
from transformers.quantizers import AutoQuantizationConfig
from transformers.utils import cached_file as cached_file
from transformers.utils.quantization_config import QuantizationConfigMixin as QuantizationConfigMixin

from moeq.errors import RunError

stock_from_pretrained = transformers.PreTrainedModel.from_pretrained.__func__
"""The `from_pretrained` that transformers has before `moeq.hf` wraps it, as a function that takes the class first."""
stock_auto_config = transformers.AutoConfig.from_pretrained.__func__
stock_parse_quantization = AutoQuantizationConfig.from_dict.__func__

HARD_CODED_SETTINGS = {"GptOssExperts": {"limit": "swiglu_limit"}}
"""The attributes that transformers 5.17 hard-codes, by class, each with the config key that later releases follow."""
TRANSPOSED_EXPERTS = ("Llama4TextExperts",)
"""The experts classes that store their matrices as [K, N], and have no `is_transposed` flag to say so."""


@contextmanager
def quiet() -> Iterator[None]:
    """Silence transformers' progress bars and advice, on every thread."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    # `disable_progress_bar` would also change the Hub client's setting.
    hook = transformers.logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        transformers.logging.set_tqdm_hook(hook)


def decode_special_floats(config: dict[str, Any]) -> dict[str, Any]:
    """Return a config.json with the infinities and NaNs, which transformers writes as objects, made floats again."""
    return transformers.PreTrainedConfig._decode_special_floats(config)


def empty_model(model_class: Any, config: Any, dtype: torch.dtype) -> Any:
    """Build a model on the meta device, all in `dtype`, whatever `config` and the configs inside it say."""
    with torch.device("meta"):
        if not torch.empty(0).is_meta:  # the model's random weights would pass for loaded ones
            raise RunError(
                "torch's meta device has no effect in this process, as after a library has wrapped `torch.empty`. "
                "Call moeq before that library, or in a process of its own."
            )
        model = model_class._from_config(config, dtype=dtype).eval()
    for module in model.modules():
        for attribute, key in HARD_CODED_SETTINGS.get(type(module).__name__, {}).items():
            setattr(module, attribute, getattr(config, key, getattr(module, attribute)))
    return model


def initialize_buffers(model: Any) -> None:
    """Compute, in place, the buffers that no file holds, such as rotary tables. The weights are left alone."""
    for tensor in model.state_dict(keep_vars=True).values():
        tensor._is_hf_initialized = True
    model.initialize_weights()


def head_names(model: Any) -> list[str]:
    """Return the names of the tensors of the head, which turns hidden states into logits."""
    head = model.get_output_embeddings()
    path = next((name for name, module in model.named_modules() if module is head), None)
    return [] if path is None else [f"{path}.{name}" for name in head.state_dict()]


def tied_weights(model: Any) -> list[tuple[str, str]]:
    """Return the pairs of parameter names that share one tensor."""
    return list(model.all_tied_weights_keys.items())


class ShapeMismatch(NamedTuple):
    """A parameter that was not loaded, because the stored tensor has another shape."""

    name: str
    stored: torch.Size
    expected: torch.Size


class WeightLoader:
    """A loader of some of a checkpoint's tensors into a model, renamed and converted as by `from_pretrained`."""

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        self.model, self.dtype = model, dtype
        self._rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in self._rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in self._rules if isinstance(rule, WeightConverter)]

    def target(self, stored: str, state: Mapping[str, Tensor]) -> str | None:
        """Return the key of the model's `state` that the tensor named `stored` goes into, or None."""
        renamed, _ = rename_source_key(stored, self._renamings, self._converters, self.model.base_model_prefix, state)
        return next((name for name in (renamed, stored) if name in state), None)

    def load(self, tensors: dict[str, Tensor]) -> list[ShapeMismatch]:
        """Put `tensors`, given by their stored names, into the model on the CPU, and return those that did not fit."""
        dtype_plan = self.model._get_dtype_plan(self.dtype)
        config = LoadStateDictConfig(dtype=self.dtype, dtype_plan=dtype_plan, weight_mapping=self._rules)
        outcome, _ = self.model._load_pretrained_model(self.model, tensors, None, config)
        for traceback in outcome.conversion_errors.values():  # it catches them all, a lack of memory too
            raise RuntimeError(" ".join(traceback.splitlines()[-3:]))
        return [ShapeMismatch(name, stored, expected) for name, stored, expected in sorted(outcome.mismatched_keys)]


class LazyTensor:
    """A value for the `state_dict` of `from_pretrained` that is read only on its way to its device.

    It passes for a safetensors slice, which transformers reads by indexing.
    """

    def __init__(self, read: Callable[[], Tensor]) -> None:
        self.read = read

    def __getitem__(self, index: Any) -> Tensor:
        return self.read()[index]


def _llama4_forward(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    x = hidden_states.flatten(0, -2)
    scores, logits = block.router(x)
    topk_ids = logits.topk(block.top_k).indices
    return block.shared_expert(x) + block.experts(x, topk_ids, scores.gather(1, topk_ids)), logits


TOPK_FORWARDS = {"Llama4TextMoe": _llama4_forward}
"""A forward that routes by top-k, for each block class that would give every expert every token times its score."""


def has_weight_on_input(block: nn.Module) -> bool:
    """Return whether an MoE block scales its experts' input by the router's weights, and not their output."""
    return type(block).__name__ in TOPK_FORWARDS


def set_experts(block: Any, experts: nn.Module) -> None:
    """Make an MoE block call `experts` with the tokens and their top-k ids and weights, in place of its own experts."""
    if forward := TOPK_FORWARDS.get(type(block).__name__):
        block.forward = MethodType(forward, block)
    block.experts = experts
    block._is_hf_initialized = True  # some models initialize the experts' weights from their block


def runs_experts_inline(block: nn.Module) -> bool:
    """Return whether `block` has a router and no experts module, and so multiplies by the experts' weights itself."""
    return hasattr(block, "router") and not hasattr(block, "experts")


def has_identity_experts(experts: nn.Module) -> bool:
    """Return whether ids past the last stored expert stand for experts that return their input, as in LongCat."""
    return bool(getattr(experts, "zero_expert_num", 0))


OutputNorm = Callable[[Tensor, Tensor], Tensor]
"""A function that normalises the experts' outputs [N, H], given the id [N] of the expert that made each."""


def move_output_norm(experts: Any, owner: nn.Module) -> OutputNorm | None:
    """Move the norm that `experts` applies before its weighted sum, if any, to `owner`, where it loads by its name."""
    if not getattr(experts, "has_post_expert_norm", False):
        return None
    owner.post_expert_norm = experts.post_expert_norm
    del experts.post_expert_norm
    experts._apply_post_expert_norm = lambda outputs, _: outputs
    return MethodType(type(experts)._apply_post_expert_norm, owner)


def eager_forward(experts: nn.Module) -> Callable[..., Tensor]:
    """Return the forward that the model's authors wrote for `experts`, not a kernel that the config selects."""
    return partial(inspect.unwrap(type(experts).forward), experts)


def expert_parameters(
    experts: nn.Module, weights: Mapping[str, Tensor], biases: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Return one expert's weights [N, K] and biases [N] under the names, and in the layout, that `experts` has."""
    if hasattr(experts, "mlp"):  # DBRX
        return {"mlp.w1": weights["gate"], "mlp.v1": weights["up"], "mlp.w2": weights["down"].T}

    is_concatenated = getattr(experts, "is_concatenated", True)
    is_transposed = getattr(experts, "is_transposed", type(experts).__name__ in TRANSPOSED_EXPERTS)
    parameters = {}
    for name, matrix in _fuse_gate_up(weights, is_concatenated).items():
        parameters[name] = matrix.T[None] if is_transposed else matrix[None]
    for name, bias in _fuse_gate_up(biases, is_concatenated).items():
        parameters[f"{name}_bias"] = bias[None]
    return parameters


def _fuse_gate_up(projections: Mapping[str, Tensor], is_concatenated: bool) -> dict[str, Tensor]:
    """Return the projections by transformers' names, with the rows of gate and up concatenated or interleaved."""
    if "gate" not in projections:
        return {f"{name}_proj": tensor for name, tensor in projections.items()}
    gate_up = torch.stack([projections["gate"], projections["up"]], dim=0 if is_concatenated else 1)
    return {"gate_up_proj": gate_up.flatten(0, 1), "down_proj": projections["down"]}
