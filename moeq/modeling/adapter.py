"""Every call that moeq makes to a private or undocumented part of transformers.

pyproject.toml bounds transformers to the releases that this file works with. `make test` runs with the newest.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.modeling_utils import LoadStateDictConfig
from transformers.utils import cached_file as cached_file
from transformers.utils.quantization_config import QuantizationConfigMixin as QuantizationConfigMixin

stock_from_pretrained = transformers.PreTrainedModel.from_pretrained.__func__
"""transformers' own `from_pretrained`, as a function that takes the class first. `moeq.hf` wraps it."""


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
    """A config.json with the infinities and NaNs that transformers wrote as objects made floats again."""
    return transformers.PreTrainedConfig._decode_special_floats(config)


def empty_model(kind: Any, config: Any, dtype: torch.dtype) -> Any:
    """A model of class `kind` on the meta device, all in `dtype`, whatever `config` and the configs inside it say."""
    with torch.device("meta"):
        return kind._from_config(config, dtype=dtype).eval()


def initialize_buffers(model: Any) -> None:
    """Compute, in place, the buffers that no file holds, such as rotary tables. The weights are left alone."""
    for tensor in model.state_dict(keep_vars=True).values():
        tensor._is_hf_initialized = True
    model.initialize_weights()


def tied_weights(model: Any) -> list[tuple[str, str]]:
    """The pairs of names that share one tensor."""
    return list(model.all_tied_weights_keys.items())


class Mismatch(NamedTuple):
    """A parameter that was not loaded, because the stored tensor has another shape."""

    name: str
    stored: torch.Size
    expected: torch.Size


class WeightLoader:
    """Loads some of a checkpoint's tensors into a model, renamed and converted as `from_pretrained` would."""

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        self.model, self.dtype = model, dtype
        self._rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in self._rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in self._rules if isinstance(rule, WeightConverter)]

    def target(self, stored: str, state: Mapping[str, Tensor]) -> str | None:
        """The key of the model's `state` that the tensor named `stored` goes into, if any."""
        renamed, _ = rename_source_key(stored, self._renamings, self._converters, self.model.base_model_prefix, state)
        return next((name for name in (renamed, stored) if name in state), None)

    def load(self, tensors: dict[str, Tensor]) -> list[Mismatch]:
        """Put `tensors`, given by their stored names, into the model on the CPU. Returns those that did not fit."""
        plan = self.model._get_dtype_plan(self.dtype)
        config = LoadStateDictConfig(dtype=self.dtype, dtype_plan=plan, weight_mapping=self._rules)
        outcome, _ = self.model._load_pretrained_model(self.model, tensors, None, config)
        for traceback in outcome.conversion_errors.values():  # it catches them all, a lack of memory too
            raise RuntimeError(" ".join(traceback.splitlines()[-3:]))
        return [Mismatch(*entry) for entry in sorted(outcome.mismatched_keys)]


def eager_forward(experts: nn.Module) -> Callable[..., Tensor]:
    """The forward that the model's authors wrote for `experts`, rather than a kernel that the config selects."""
    return partial(inspect.unwrap(type(experts).forward), experts)


def expert_parameters(
    experts: nn.Module, weights: Mapping[str, Tensor], biases: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """One expert's weights [N, K] and biases [N], by projection, under the names and in the layout of `experts`."""
    if hasattr(experts, "mlp"):  # DBRX
        return {"mlp.w1": weights["gate"], "mlp.v1": weights["up"], "mlp.w2": weights["down"].T}

    def fused(parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if "gate" not in parts:
            return {f"{name}_proj": part for name, part in parts.items()}
        axis = 0 if getattr(experts, "is_concatenated", True) else 1
        gate_up = torch.stack([parts["gate"], parts["up"]], axis).flatten(0, 1)
        return {"gate_up_proj": gate_up, "down_proj": parts["down"]}

    transposed = getattr(experts, "is_transposed", True)  # Llama-4's experts have no flags
    matrices = {name: (matrix.T if transposed else matrix)[None] for name, matrix in fused(weights).items()}
    return matrices | {f"{name}_bias": bias[None] for name, bias in fused(biases).items()}
