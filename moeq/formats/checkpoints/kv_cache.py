"""A quantized KV cache, described apart from any format, and the names under which checkpoints store its scales."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple, Self

from moeq.formats.dtypes import WEIGHT_ELEMENTS, TensorType
from moeq.json_types import Json

ALGORITHM_KEY, SCHEME_KEY = "kv_cache_quant_algo", "kv_cache_scheme"

SPELLINGS = {
    ".k_proj.k_scale": ("k",),
    ".v_proj.v_scale": ("v",),
    ".qkv_proj.k_scale": ("k",),
    ".qkv_proj.v_scale": ("v",),
    ".k_proj.output_scale": ("k",),
    ".v_proj.output_scale": ("v",),
    ".q_proj.output_scale": ("q",),
    ".prob_output_scale": ("prob",),
    ".k_cache.scale": ("k",),
    ".v_cache.scale": ("v",),
    ".q.scale": ("q",),
    ".kv_scale": ("k", "v"),
    ".k_scale": ("k",),
    ".v_scale": ("v",),
    ".q_scale": ("q",),
    ".prob_scale": ("prob",),
}
"""What may follow an attention module's name in the name of a scale, with the operands that it scales.

The first that fits counts. As in vLLM, each is read in any format.
"""
ZERO_POINT = re.compile(r"\.([qkv]|[qkv]_proj\.output)_zero_point$")
"""The pattern of the zero points that some writers store even for a symmetric cache, and that no engine reads."""
VENDOR_TENSOR = re.compile(
    r"\.(output_(scale|zero_point)|[kv]_proj\.[kv]_bias|[qkv]_global_scale|kv_cache_(scale|offset)|fa_[qkv]\.\w+)$"
)
"""The pattern of a cache's tensors that mean something in one format only."""

PER_HEAD = "a scale for each head"
DYNAMIC = "dynamic scales"
LATENT = "scales for MLA's latent cache"
FUSED = "scales for attention that has no k_proj"
LATENT_PROJECTIONS = ("kv_b_proj", "wkv_b", "wkv")
"""The names of the linear modules that only attention with a latent cache has."""


class Scale(NamedTuple):
    """The identity of one scale of a cache, which is the same in every format."""

    attention: str
    """The attention module, such as `model.layers.0.self_attn`."""
    operand: str
    """What is scaled: "k", "v", "q", or "prob" for the output of the softmax."""

    def __str__(self) -> str:
        return f"the {self.operand} scale of {self.attention}"


@dataclass(frozen=True)
class CacheSpec:
    """How keys and values are rounded, in the words of compressed-tensors."""

    element: str = "fp8"
    """The element type. "fp8" is symmetric E4M3; any other goes by its vendor's name, such as "nvfp4"."""
    strategy: str = "tensor"
    """What one scale covers, such as "tensor" or "attn_head"."""
    dynamic: bool = False

    @classmethod
    def parse(cls, config: Json) -> Self | None:
        """Return the spec under `kv_cache_scheme` or `kv_cache_quant_algo`, or None if neither key gives one."""
        declared = config.get(SCHEME_KEY) or config.get(ALGORITHM_KEY) or "none"
        if isinstance(declared, dict):
            element = ("fp" if declared.get("type") == "float" else "int") + str(declared.get("num_bits", 8))
            element = "nvfp4" if element == "fp4" else element
            if not declared.get("symmetric", True):
                element = f"asymmetric {element}"
            return cls(element, declared.get("strategy") or "tensor", bool(declared.get("dynamic")))
        name = declared.lower()
        if name in ("static", "dynamic"):  # Quark's spelling in format fp8
            return cls(dynamic=name == "dynamic")
        return None if name == "none" else cls(name)

    @property
    def is_static_fp8(self) -> bool:
        """Whether keys and values are rounded to FP8 under stored scales, as moeq's own forward passes can do."""
        return self.element == "fp8" and not self.dynamic

    def to_scheme(self) -> Json:
        """Return the `kv_cache_scheme` of an FP8 cache."""
        return {"num_bits": 8, "type": "float", "strategy": self.strategy, "symmetric": True, "dynamic": self.dynamic}

    def __str__(self) -> str:
        if self.element != "fp8":
            return self.element
        return f"fp8 per {self.strategy.removeprefix('attn_')}" + (", dynamic" if self.dynamic else "")


@dataclass(frozen=True, eq=False)
class KVCache:
    """The quantized KV cache of a checkpoint that was read, or of one that is planned."""

    spec: CacheSpec
    format: str | None
    """The name of the format whose `keys` and `tensors` these are, or None for a new cache that has none yet."""
    keys: Mapping[str, Any] = field(default_factory=dict)
    """The declaration, in the form that the format's `build_config` takes."""
    fully_declared: bool = True
    """Whether the declaration stands in every place where an engine looks for it."""
    scales: Mapping[Scale, str] = field(default_factory=dict)
    """The name of the tensor that holds each scale. Engines take a scale that is not stored to be 1."""
    tensors: Mapping[str, TensorType] = field(default_factory=dict)
    """All the cache's tensors: its scales, and any zero points and offsets."""
    attention_kinds: frozenset[str] = frozenset()
    """Which of `LATENT` and `FUSED` hold for a module that has scales."""

    @property
    def operands(self) -> list[str]:
        """The operands for which some module has a scale."""
        return sorted({scale.operand for scale in self.scales})

    @property
    def vendor_tensors(self) -> list[str]:
        """The tensors that are not among `scales` and yet matter, so that only the same format can hold them."""
        scales, is_symmetric = set(self.scales.values()), self.spec.element == "fp8"
        return [name for name in self.tensors if name not in scales and not (is_symmetric and ZERO_POINT.search(name))]

    def needs(self) -> Iterator[str]:
        """Yield each thing that a format must hold beyond static FP8 per tensor, as a refusal names it."""
        if self.spec.element != "fp8":
            yield f"the type {self.spec.element}"
        if self.spec.strategy != "tensor":
            yield PER_HEAD if self.spec.strategy == "attn_head" else f"a scale for each {self.spec.strategy}"
        if self.spec.dynamic:
            yield DYNAMIC
        yield from (f"the tensor {name} ({self.tensors[name]})" for name in self.vendor_tensors)
        yield from sorted(self.attention_kinds)
        for scale in self.scales:
            # Engines fill in the other of the pair differently in each format.
            if scale.operand in "kv" and any(Scale(scale.attention, one) not in self.scales for one in "kv"):
                yield f"{scale} alone"

    def to_json(self) -> Json:
        """Return what `inspect` and a run's summary say of the cache."""
        return asdict(self.spec) | {"name": str(self.spec), "operands": self.operands, "tensors": len(self.tensors)}

    def with_tensors(self, tensors: Mapping[str, TensorType], names: Sequence[str]) -> Self:
        """Return the cache with those of `names` that are its own. `tensors` are all the checkpoint's."""
        scales: dict[Scale, str] = {}
        own = {}
        for name in names:
            suffix = next(filter(name.endswith, SPELLINGS), None)
            if suffix or ZERO_POINT.search(name) or VENDOR_TENSOR.search(name):
                own[name] = tensors[name]
            if suffix and self._is_scale(tensors[name]):
                scales |= {Scale(name.removesuffix(suffix), operand): name for operand in SPELLINGS[suffix]}
        modules = {name.rpartition(".")[0] for name in tensors if name not in own}
        kinds = {_attention_kind(scale.attention, modules) for scale in scales}
        return replace(self, scales=scales, tensors=own, attention_kinds=frozenset(filter(None, kinds)))

    def _is_scale(self, tensor: TensorType) -> bool:
        count = math.prod(tensor.shape)
        return tensor.dtype in WEIGHT_ELEMENTS and (count == 1 or (count > 1 and self.spec.strategy == "attn_head"))


def _attention_kind(attention: str, modules: set[str]) -> str | None:
    """Return `LATENT` or `FUSED` for an attention module that is so, and None for one with a k_proj."""
    if f"{attention}.k_proj" in modules:
        return None
    return LATENT if any(f"{attention}.{name}" in modules for name in LATENT_PROJECTIONS) else FUSED


@dataclass(frozen=True)
class CacheStorage:
    """How a format stores the scales of an FP8 cache, which are always F32, and which caches it can hold."""

    suffixes: Mapping[str, str]
    """What follows the attention module's name in the name of each operand's scale."""
    holds: tuple[str, ...] = ()
    """Those of `KVCache.needs` that the format meets."""
    shape: tuple[int, ...] = ()
    """The shape of a scale for a whole tensor."""

    def unmet_need(self, cache: KVCache) -> str | None:
        """Return the first thing about `cache` that the format cannot hold, or None if it holds all."""
        unmet = [need for need in cache.needs() if need not in self.holds]
        unmet += [f"{operand} scales" for operand in cache.operands if operand not in self.suffixes]
        return unmet[0] if unmet else None

    def renamed(self, cache: KVCache) -> KVCache:
        """Return `cache` with its scales under this format's names and shapes, and with no other tensors."""
        scales, tensors = {}, {}
        for scale, old_name in cache.scales.items():
            name = scales[scale] = scale.attention + self.suffixes[scale.operand]
            per_head = (math.prod(cache.tensors[old_name].shape), 1, 1)
            tensors[name] = TensorType("F32", self.shape if cache.spec.strategy == "tensor" else per_head)
        return replace(cache, scales=scales, tensors=tensors)
