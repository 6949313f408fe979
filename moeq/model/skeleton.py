"""A checkpoint's transformers model without its weights, which are read into it a part at a time."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.modeling_utils import LoadStateDictConfig, local_torch_dtype
from transformers.utils import logging as hf_logging

from moeq.checkpoint.layers import BESIDE_THE_MODEL, LAYER_NUMBER
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import load_tensor
from moeq.errors import MoeqError
from moeq.model.experts import UnsupportedModel, replace_experts

RUNS_AS = {"kimi_k2": "deepseek_v3"}
"""Model types that transformers knows by another name."""
QUANTIZATION_KEYS = ("quantization_config", "compression_config")


def plain_config(checkpoint: Checkpoint) -> Any:
    """As if unquantized. Only transformers' own classes are used, so none of the checkpoint's code can run."""
    saved = transformers.PreTrainedConfig._decode_special_floats(copy.deepcopy(checkpoint.config))
    for part in (saved, saved.get("text_config")):
        if isinstance(part, dict):
            # A config can also name a kernel on the Hub as its attention.
            for key in [key for key in part if key in (*QUANTIZATION_KEYS, "auto_map") or "_implementation" in key]:
                del part[key]
            if (model_type := part.get("model_type")) in RUNS_AS:
                part["model_type"] = RUNS_AS[model_type]
    if saved.get("model_type") not in transformers.CONFIG_MAPPING:
        raise UnsupportedModel(
            f"transformers {transformers.__version__} has no model of type {saved.get('model_type')!r}, and moeq "
            "never runs a checkpoint's own code. A newer transformers may have it."
        )
    with unsupported_on_failure(checkpoint, "read the config of"):
        return transformers.CONFIG_MAPPING[saved["model_type"]].from_dict(saved)


def model_class(config: Any) -> tuple[Any, Any]:
    """The class that gives logits for text, and the part of `config` that it takes."""
    for mapping in (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        if type(config) in mapping:
            found = mapping[type(config)]
            return found, config if isinstance(config, found.config_class) else config.get_text_config()
    raise UnsupportedModel(f"transformers has no language model of type {config.model_type!r}.")


def stored_names(checkpoint: Checkpoint) -> list[str]:
    """What `load_tensor` gives: every tensor outside the routed experts, as if unquantized."""
    return [*checkpoint.others, *(f"{module}.weight" for module in checkpoint.linears)]


@contextmanager
def unsupported_on_failure(checkpoint: Checkpoint, verb: str) -> Iterator[None]:
    """transformers raises errors of every kind for a config that it cannot follow."""
    try:
        yield
    except (MoeqError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise UnsupportedModel(
            f"transformers {transformers.__version__} cannot {verb} {checkpoint.location.model} "
            f"({type(error).__name__}: {cause})."
        ) from error


@contextmanager
def quiet() -> Iterator[None]:
    """No progress bars or advice from transformers."""
    verbosity, bars = hf_logging.get_verbosity(), hf_logging._tqdm_active
    hf_logging.set_verbosity_error()
    hf_logging._tqdm_active = False  # the public switch would also change the Hub client's
    try:
        yield
    finally:
        hf_logging.set_verbosity(verbosity)
        hf_logging._tqdm_active = bars


class Skeleton:
    """A part is a decoder layer, by its position, or None for all that lies outside them. Towers are never loaded."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        self.checkpoint, self.device, self.dtype = checkpoint, device, dtype
        with quiet(), unsupported_on_failure(checkpoint, "build"):
            kind, config = model_class(plain_config(checkpoint))
            with torch.device("meta"), local_torch_dtype(dtype):
                self.model = kind(config).eval()
            self._fill_buffers()
            self.experts = replace_experts(self.model, checkpoint)
            self._rules = get_model_conversion_mapping(self.model)
        first = next(iter(self.experts))
        self._prefix = first[: LAYER_NUMBER.search(first).start(1)]  # type: ignore[union-attr]
        self.layers: nn.ModuleList = self.model.get_submodule(self._prefix[:-1])
        self._empty = self.model.state_dict(keep_vars=True)
        self._targets: dict[int | None, list[str]] = {}
        for name in self._empty:
            if not BESIDE_THE_MODEL.search(name):
                self._targets.setdefault(self._part_of(name), []).append(name)
        self._sources = self._sources_by_part()

    def load(self, part: int | None) -> None:
        tensors = {name: load_tensor(self.checkpoint, name) for name in self._sources.get(part, [])}
        plan = self.model._get_dtype_plan(self.dtype)
        config = LoadStateDictConfig(dtype=self.dtype, dtype_plan=plan, weight_mapping=self._rules)
        with quiet(), unsupported_on_failure(self.checkpoint, "load"):
            outcome, _ = self.model._load_pretrained_model(self.model, tensors, None, config)
        for name, found, wanted in sorted(outcome.mismatched_keys):
            raise MoeqError(
                f"{name} has shape {list(found)} in {self.checkpoint.location.model}, but config.json implies "
                f"{list(wanted)}. Restore the config that came with these weights."
            )
        names = self._targets.get(part, [])
        loaded = {name: tensor.to(self.device) for name in names if not (tensor := self._get(name)).is_meta}
        for pair in self.model.all_tied_weights_keys.items():
            for name, twin in (pair, pair[::-1]):
                if twin in loaded and name in names:
                    loaded.setdefault(name, loaded[twin])
        check_loaded(self.checkpoint, [name for name in names if name not in loaded])
        for name, tensor in loaded.items():
            self._set(name, tensor)

    def unload(self, part: int | None) -> None:
        for name in self._targets.get(part, []):
            self._set(name, self._empty[name])

    def _part_of(self, name: str) -> int | None:
        return int(name.removeprefix(self._prefix).partition(".")[0]) if name.startswith(self._prefix) else None

    def _sources_by_part(self) -> dict[int | None, list[str]]:
        renamings = [rule for rule in self._rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in self._rules if isinstance(rule, WeightConverter)]
        sources: dict[int | None, list[str]] = {}
        for name in stored_names(self.checkpoint):
            target, _ = rename_source_key(name, renamings, converters, self.model.base_model_prefix, self._empty)
            target = target if target in self._empty else name
            if target in self._empty and not BESIDE_THE_MODEL.search(target):
                sources.setdefault(self._part_of(target), []).append(name)
        return sources

    def _fill_buffers(self) -> None:
        """No file holds rotary tables and the like. As in `from_pretrained`, the model's initialiser makes them."""
        computed = [name for name, _ in self.model.named_non_persistent_buffers(remove_duplicate=False)]
        for name in computed:
            self._set(name, torch.zeros_like(self._get(name), device="cpu"))
        for tensor in self.model.state_dict(keep_vars=True).values():
            tensor._is_hf_initialized = True
        self.model.initialize_weights()
        for name in computed:
            self._set(name, self._get(name).to(self.device))

    def _get(self, name: str) -> torch.Tensor:
        return self.model.get_parameter_or_buffer(name)

    def _set(self, name: str, tensor: torch.Tensor) -> None:
        owner, _, key = name.rpartition(".")
        is_parameter = isinstance(self._get(name), nn.Parameter)
        setattr(self.model.get_submodule(owner), key, nn.Parameter(tensor, False) if is_parameter else tensor)


def check_loaded(checkpoint: Checkpoint, missing: list[str]) -> None:
    """transformers would fill a missing tensor at random."""
    if missing:
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise MoeqError(
            f"{checkpoint.location.model} holds no tensor for the model's {missing[0]}{more}. "
            "The checkpoint is incomplete, or config.json is not its own: fetch both again."
        )


def check_tokens(checkpoint: Checkpoint, model: Any, ids: torch.Tensor) -> None:
    vocabulary = len(model.get_input_embeddings().weight)
    if (largest := int(ids.max())) >= vocabulary:
        raise MoeqError(
            f"The tokenizer gives token {largest}, but {checkpoint.location.model} has only {vocabulary}. "
            "Restore the tokenizer that came with these weights."
        )
