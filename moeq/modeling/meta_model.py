"""A checkpoint's transformers model on the meta device, whose weights are read into it a part at a time."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moeq.checkpoint.consistency import GENERATES
from moeq.checkpoint.layers import BESIDE_THE_MODEL, LAYER_NUMBER
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import load_tensor
from moeq.errors import MoeqError
from moeq.modeling import adapter
from moeq.modeling.adapter import quiet
from moeq.modeling.config import language_model_class, plain_config
from moeq.modeling.failures import unsupported_on_failure
from moeq.modeling.replace_experts import replace_experts

OUTSIDE_LAYERS = None
"""The part of a model that lies outside its decoder layers: the embeddings, the last norm and the head."""


class MetaModel:
    """A model on the meta device, whose parts are loaded and unloaded one at a time.

    A part is a decoder layer, by its index, or `OUTSIDE_LAYERS`. Vision and audio towers are never loaded.
    """

    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        self.checkpoint, self.device = checkpoint, device
        self.read_tensor: Callable[[str], Tensor] = partial(load_tensor, checkpoint)
        """The function that gives a tensor outside the routed experts, by its stored name."""
        with quiet(), unsupported_on_failure(checkpoint, "build"):
            model_class, config = language_model_class(plain_config(checkpoint))
            self.model = adapter.empty_model(model_class, config, dtype)
            self._fill_buffers()
            self.experts = replace_experts(self.model, checkpoint)
            self._loader = adapter.WeightLoader(self.model, dtype)
        first_experts = next(iter(self.experts))
        number = LAYER_NUMBER.search(first_experts)
        assert number is not None
        self._layer_prefix = first_experts[: number.start(1)]
        layers_name = self._layer_prefix.removesuffix(".")
        self.layers: nn.ModuleList = self.model.get_submodule(layers_name)
        self.decoder: nn.Module = self.model.get_submodule(layers_name.rpartition(".")[0])
        """The module that holds the layers, and takes embeddings to the hidden states that the head reads."""

        self._meta_tensors = self.model.state_dict(keep_vars=True)
        self._model_names: dict[int | None, list[str]] = defaultdict(list)
        """The names that the model gives the tensors of each part."""
        self._stored_names: dict[int | None, list[str]] = defaultdict(list)
        """The names that the files give the tensors of each part."""
        for name in checkpoint.other_shapes:
            target = self._loader.target(name, self._meta_tensors)
            if target and not BESIDE_THE_MODEL.search(target):
                self._stored_names[self._part_of(target)].append(name)
        absent_head = self._absent_head()
        self.has_head = not absent_head
        """Whether the model gives logits. A classifier, a reward model or a bare decoder gives none."""
        for name in self._meta_tensors:
            if name not in absent_head and not BESIDE_THE_MODEL.search(name):
                self._model_names[self._part_of(name)].append(name)

    def load(self, part: int | None) -> None:
        """Read the weights of one part onto the device, and raise if one is missing or has the wrong shape."""
        names = self._model_names[part]
        with quiet(), unsupported_on_failure(self.checkpoint, "load"):
            with self.checkpoint.prefetch(self.checkpoint.tensor_ranges(self._stored_names[part])):
                stored = {name: self.read_tensor(name) for name in self._stored_names[part]}
            if mismatches := self._loader.load(stored):
                name, found, expected = mismatches[0]
                raise MoeqError(
                    f"{name} has shape {list(found)} in {self.checkpoint.location.model}, but config.json implies "
                    f"{list(expected)}. Restore the config that came with these weights."
                )
            loaded = {name: self._get(name).to(self.device) for name in names if not self._get(name).is_meta}
        for first, second in adapter.tied_weights(self.model):
            for name, twin in ((first, second), (second, first)):  # the files may hold either one
                if twin in loaded and name in names:
                    loaded.setdefault(name, loaded[twin])
        check_loaded(self.checkpoint, [name for name in names if name not in loaded])
        for name, tensor in loaded.items():
            set_tensor(self.model, name, tensor)

    def unload(self, part: int | None) -> None:
        """Free the weights of one part."""
        for name in self._model_names[part]:
            set_tensor(self.model, name, self._meta_tensors[name])

    def _absent_head(self) -> list[str]:
        """Return the head's tensors if the model was saved by a class that has no head, and else none."""
        saved_by = self.checkpoint.config.get("architectures")
        if not saved_by or GENERATES.search(str(saved_by)):
            return []
        head = adapter.head_names(self.model)
        stored = {self._loader.target(name, self._meta_tensors) for name in self._stored_names[OUTSIDE_LAYERS]}
        return head if stored.isdisjoint(head) else []

    def _part_of(self, name: str) -> int | None:
        if not name.startswith(self._layer_prefix):
            return OUTSIDE_LAYERS
        return int(name.removeprefix(self._layer_prefix).partition(".")[0])

    def _fill_buffers(self) -> None:
        """Compute the buffers that no file holds, such as rotary tables, on the CPU as `from_pretrained` does."""
        computed = [name for name, _ in self.model.named_non_persistent_buffers(remove_duplicate=False)]
        for name in computed:
            set_tensor(self.model, name, torch.zeros_like(self._get(name), device="cpu"))
        adapter.initialize_buffers(self.model)
        for name in computed:
            set_tensor(self.model, name, self._get(name).to(self.device))

    def _get(self, name: str) -> Tensor:
        return self.model.get_parameter_or_buffer(name)


def set_tensor(model: nn.Module, name: str, tensor: Tensor) -> None:
    """Replace the parameter or buffer `name` of `model`."""
    path, _, key = name.rpartition(".")
    owner = model.get_submodule(path)
    if isinstance(getattr(owner, key), nn.Parameter):
        tensor = nn.Parameter(tensor, requires_grad=False)
    setattr(owner, key, tensor)


def check_loaded(checkpoint: Checkpoint, missing: list[str]) -> None:
    """Raise if any tensor is `missing`, which transformers would fill at random."""
    if missing:
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise MoeqError(
            f"{checkpoint.location.model} holds no tensor for the model's {missing[0]}{more}. "
            "The checkpoint is incomplete, or config.json is not its own: fetch both again."
        )


def check_tokens(checkpoint: Checkpoint, model: Any, ids: Tensor) -> None:
    """Raise if a token id is beyond the model's vocabulary."""
    vocabulary = len(model.get_input_embeddings().weight)
    if (largest := int(ids.max())) >= vocabulary:
        raise MoeqError(
            f"The tokenizer gives token {largest}, but {checkpoint.location.model} has only {vocabulary}. "
            "Restore the tokenizer that came with these weights."
        )
