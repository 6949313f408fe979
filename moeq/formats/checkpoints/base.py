"""The base class of checkpoint formats."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace

from moeq.formats.checkpoints.fp8_blocks import is_blocked
from moeq.formats.checkpoints.inference import infer
from moeq.formats.checkpoints.kv_cache import ALGORITHM_KEY, SCHEME_KEY, CacheSpec, CacheStorage, KVCache
from moeq.formats.checkpoints.metadata import CheckpointMetadata
from moeq.formats.checkpoints.output_manifest import OutputManifest, WriteOptions
from moeq.formats.checkpoints.placement import Placement
from moeq.formats.checkpoints.stored_layer import StoredLayer, is_stored
from moeq.formats.checkpoints.stored_matrix import Reading, StoredMatrix
from moeq.formats.codec import ExpertCodec
from moeq.formats.dtypes import TensorType
from moeq.formats.elements import ElementType
from moeq.formats.fields import Field, bias_fields, plain_weight
from moeq.formats.moe import ExpertShape
from moeq.formats.naming import ExpertNaming, WeightName
from moeq.formats.schemes import WHOLE, Scheme
from moeq.formats.targets import Target
from moeq.json_types import Json

WORD_BITS = 32


class CheckpointFormat(ABC):
    """A convention for storing quantized matrices as tensors and declaring them in config.json.

    A subclass sets the first three attributes and gives the four abstract methods. It may override the rest.
    """

    name: str
    """The name that `--format` takes."""
    quant_method: str | None
    """The value of `quant_method` in the `quantization_config` of this format."""
    summary: str
    """The schemes that the format holds, in words that complete "it holds ..." in a refusal."""

    quant_config_files: tuple[str, ...] = ()
    """The names of the JSON files that the format keeps beside config.json."""
    model_types: tuple[str, ...] = ()
    """The only model types that may be written in this format; empty if all may."""
    mixes_schemes = False
    """Whether the quantized layers of one checkpoint may differ in their scheme."""
    one_scale_fmt = False
    """Whether one key, `scale_fmt`, says for the whole checkpoint that FP8 block scales are powers of two."""
    needs_quantized_layer = True
    """Whether a checkpoint in this format must have at least one quantized MoE layer."""
    unquantized_roles: tuple[str, ...] = ("head",)
    """The roles of the modules that the engines' loaders of this format never take to be quantized."""
    cache_storage: CacheStorage | None = None
    """How the format stores an FP8 KV cache. Without it, the format keeps only a cache that was already in it."""
    kernel_ready = False
    """Whether experts are laid out for one target's kernels, so that writing needs a target."""
    cuts_ranks = False
    """Whether the whole model is cut for one tensor-parallel size as it is written, for a single engine."""
    target: Target | None = None
    """The target that a kernel-ready format writes for."""

    @abstractmethod
    def supports(self, scheme: Scheme) -> bool:
        """Return whether the config can declare all of a quantized `scheme`, so that reading gives it back."""

    @abstractmethod
    def fields(self, scheme: Scheme) -> tuple[Field, ...]:
        """Return the tensors of one quantized linear module, with the codes first and without the bias."""

    @abstractmethod
    def parse_config(self, metadata: CheckpointMetadata, module: str) -> Scheme | None:
        """Return the scheme of `module`, or None if it has no quantized weight in this format."""

    @abstractmethod
    def build_config(self, manifest: OutputManifest, options: WriteOptions) -> dict[str, Json]:
        """Return the `quant_config_files` by name, and under "quantization_config" what goes into config.json."""

    # What the format can hold

    def for_ranks(self, tp: int) -> "CheckpointFormat":
        """Return the format that writes for `tp` ranks, which is this one unless it `cuts_ranks`."""
        return self

    def adapt(self, scheme: Scheme, shape: ExpertShape) -> Scheme:
        """Return the variant of `scheme` that this format needs, such as one with a scale per row."""
        return scheme

    def unsupported_reason(self, scheme: Scheme, shape: ExpertShape) -> str | None:
        """Return why experts of this scheme and shape cannot be written, or None if they can."""
        if not scheme.quantized:
            return None
        if scheme.down_rotation:
            return "it cannot declare the rotation of down_proj"
        if not self.supports(scheme):
            return f"it holds {self.summary}, not {scheme}"
        multiple = self.size_multiple(scheme)
        if shape.hidden % multiple or shape.intermediate % multiple:
            sizes = f"{shape.hidden} by {shape.intermediate}"
            return f"it needs sizes that {multiple} divides, and these experts are {sizes}"
        return None

    def size_multiple(self, scheme: Scheme) -> int:
        """Return the number that must divide both sizes of an expert: groups are whole, and narrow codes fill words."""
        rows, group = scheme.weights.block
        bits = scheme.weights.element.bits
        if rows == 1 and group != WHOLE:
            return group
        if bits < 8:
            return math.lcm(bits, WORD_BITS) // bits
        return 1

    def unsupported_mixture_reason(self, schemes: Sequence[Scheme]) -> str | None:
        """Return why `schemes` cannot be in one checkpoint, or None if they can."""
        quantized = {scheme for scheme in schemes if scheme.quantized}
        if len(quantized) > 1 and not self.mixes_schemes:
            return "it holds one scheme for all quantized layers"
        block_scales = {scheme.weights.scale for scheme in quantized if is_blocked(scheme)}
        if self.one_scale_fmt and len(block_scales) > 1:
            return "it cannot hold FP8 blocks both with and without power-of-two scales"
        return None

    def keeps(self, linear: Scheme, experts: Sequence[Scheme]) -> bool:
        """Return whether a linear module can stay quantized beside experts in these schemes, quantized or not."""
        return linear.quantized and any(one.quantized for one in experts) and self.supports_linear(linear, experts)

    def unsupported_linears_reason(self, linears: Sequence[Scheme], experts: Sequence[Scheme]) -> str | None:
        """Return why modules outside the routed experts cannot have all of these schemes, or None if they can."""
        for index, linear in enumerate(linears):
            beside = [*experts, *linears[:index]]
            if not any(scheme.quantized for scheme in experts):
                return "moeq quantizes other modules only beside quantized experts"
            if not self.supports_linear(linear, beside):
                reason = self.unsupported_mixture_reason([*beside, linear])
                return reason or f"it cannot hold {linear} outside the experts"
        return None

    def supports_linear(self, linear: Scheme, experts: Sequence[Scheme]) -> bool:
        """Return whether the config can declare a linear module's scheme beside those of quantized experts."""
        if linear.down_rotation or self.unsupported_mixture_reason([*experts, linear]):
            return False
        return self.supports(linear)

    # Writing

    def weight_names(self, naming: ExpertNaming) -> tuple[WeightName, ...]:
        """Return the names under which this format stores experts that the model itself names by `naming`.

        Engines cannot mix namings, so unquantized layers get the same names as the quantized ones beside them.
        """
        return naming.per_expert.weight_names

    def linear_fields(self, scheme: Scheme, model_element: ElementType) -> tuple[Field, ...]:
        """Return the tensors to write for a linear module, in a model that engines compute in `model_element`."""
        return self.fields(scheme)

    def expert_fields(self, scheme: Scheme, weight_name: WeightName) -> tuple[Field, ...]:
        """Return the tensors of one quantized matrix of an expert, which are usually those of a linear module."""
        return self.fields(scheme)

    def codec(self, scheme: Scheme, shape: ExpertShape, naming: ExpertNaming) -> ExpertCodec:
        """Return the codec that writes one layer's experts in this format."""
        fields = [(name, self._fields_and_bias(scheme, shape, name)) for name in self.weight_names(naming)]
        return ExpertCodec(scheme, shape, naming, tuple(fields))

    def model_keys(self, manifest: OutputManifest) -> Json:
        """Return the keys with which a config.json of `model_types` describes its experts, in any format."""
        return {}

    def edit_config(self, config: Json) -> Json:
        """Return config.json with the changes that this format needs outside `quantization_config`."""
        return config

    def place(self, tensors: Mapping[str, TensorType], config: Json) -> dict[str, Placement]:
        """Return where each of a model's tensors lies in the files, or nothing if all are stored as they are."""
        return {}

    # The KV cache

    def parse_kv_cache(self, metadata: CheckpointMetadata) -> KVCache | None:
        """Return the quantized KV cache that the config declares, still without its tensors, or None."""
        config = metadata.quantization
        keys = {key: config[key] for key in (ALGORITHM_KEY, SCHEME_KEY) if config.get(key)}
        spec = CacheSpec.parse(keys)
        return KVCache(spec, self.name, keys) if spec else None

    def build_kv_cache(self, cache: KVCache) -> Json:
        """Return the `keys` that declare an FP8 cache which `cache_storage` holds."""
        return {SCHEME_KEY: cache.spec.to_scheme()}

    def read_kv_cache(self, metadata: CheckpointMetadata, names: Sequence[str]) -> KVCache | None:
        """Return a checkpoint's quantized KV cache, whose tensors are among `names`, or None if it has none."""
        cache = self.parse_kv_cache(metadata)
        return cache.with_tensors(metadata.tensors, names) if cache else None

    def unsupported_cache_reason(self, cache: KVCache) -> str | None:
        """Return why a KV cache cannot be written in this format, or None if it can."""
        if cache.format == self.name:
            return None
        whose = "the source's" if cache.format else "this model's"
        if self.cache_storage is None:
            return f"it cannot hold {whose} KV cache ({cache.spec})"
        if need := self.cache_storage.unmet_need(cache):
            return f"it cannot hold {whose} KV cache, which has {need}"
        return None

    def store_kv_cache(self, cache: KVCache) -> KVCache:
        """Return a supported cache under this format's keys and names. One that only its own format holds is kept."""
        if self.cache_storage is None or self.cache_storage.unmet_need(cache):
            return cache
        stored = self.cache_storage.renamed(cache)
        return replace(stored, format=self.name, keys=self.build_kv_cache(cache), fully_declared=True)

    # Reading

    def recognises(self, metadata: CheckpointMetadata) -> bool:
        """Return whether a checkpoint is in this format."""
        return metadata.quant_method == self.quant_method

    def find_placements(self, metadata: CheckpointMetadata) -> dict[str, Placement]:
        """Return what `place` gave for the model whose stored tensors `metadata` has."""
        return {}

    def declaration_problems(self, metadata: CheckpointMetadata) -> list[str]:
        """Return a message for each way in which the format's engine would mistake a checkpoint that moeq can read."""
        return []

    def read_target(self, metadata: CheckpointMetadata) -> str | None:
        """Return the name of the target that a checkpoint was laid out for, or None if it is in plain order."""
        return None

    def read_declared(self, matrix: StoredMatrix) -> Reading | None:
        """Return the config's account of a quantized matrix, whether or not its tensors fit it, or None."""
        scheme = self.parse_config(matrix.metadata, matrix.module)
        if scheme is None:
            return None
        is_expert = bool(matrix.weight_name.projections)
        fields = self.expert_fields(scheme, matrix.weight_name) if is_expert else self.fields(scheme)
        return Reading.of(matrix, scheme, fields)

    def read_matrix(self, matrix: StoredMatrix) -> Reading | None:
        """Return how a matrix is stored: as declared, unless its tensors contradict that and show another scheme."""
        if scheme := matrix.checkpoint.plain_scheme(matrix.module + matrix.weight_name.weight):
            return Reading.of(matrix, scheme, [plain_weight(scheme.weights.element)])
        if not matrix.stored:
            return None
        declared = self.read_declared(matrix)
        if self.kernel_ready or (declared and declared.is_complete):
            return declared
        return infer(matrix) or declared

    def read_layer(
        self, metadata: CheckpointMetadata, prefix: str, naming: ExpertNaming, count: int | None
    ) -> ExpertCodec | None:
        """Return the codec that reads the experts of the MoE layer `prefix`, or None if they do not follow `naming`.

        `count` is the number of experts. It is needed unless they are stacked on an axis of their own. If the tensors
        follow the naming only in part, the codec is that of the nearest arrangement.
        """
        nearest = None
        for weight_names in dict.fromkeys([naming.weight_names, self.weight_names(naming), *naming.rearrangements]):
            codec = StoredLayer(metadata, prefix, naming, weight_names, self.read_matrix).codec(count)
            if codec and is_stored(codec, prefix, metadata):
                return codec
            nearest = nearest or codec
        return nearest

    def _weight_fields(self, scheme: Scheme, weight_name: WeightName) -> tuple[Field, ...]:
        if scheme.quantized:
            return self.expert_fields(scheme, weight_name)
        return (plain_weight(scheme.weights.element, weight_name.weight, weight_name.transposed),)

    def _fields_and_bias(self, scheme: Scheme, shape: ExpertShape, weight_name: WeightName) -> tuple[Field, ...]:
        return self._weight_fields(scheme, weight_name) + bias_fields(weight_name, shape.bias)
