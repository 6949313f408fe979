"""The plan: from headers alone, every output tensor's shard and offset, and the tasks that fill them."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache

from moeq.checkpoint.attention import cached_attentions
from moeq.checkpoint.documents import json_bytes
from moeq.checkpoint.header import build_header
from moeq.checkpoint.index import INDEX, SINGLE_FILE
from moeq.checkpoint.layers import Layer, natural_order
from moeq.checkpoint.reader import CONFIG, Checkpoint
from moeq.checkpoint.record import RECIPE, RECORD, SMOOTHING
from moeq.checkpoint.smoothing_file import stored_types
from moeq.engines import edit_config
from moeq.formats.checkpoints.output_manifest import OutputManifest
from moeq.formats.checkpoints.placement import Placement
from moeq.formats.codec import ExpertCodec
from moeq.formats.dtypes import TensorType
from moeq.formats.naming import NAMINGS, ExpertNaming
from moeq.formats.schemes import Scheme
from moeq.formats.widening import WIDENED, WideningCodec
from moeq.json_types import Json
from moeq.pipeline.job import Job
from moeq.pipeline.served_schemes import smoothed_layers
from moeq.pipeline.tasks import (
    CacheScaleTask,
    CopyTask,
    ExpertTask,
    LinearsTask,
    MeasuredScaleTask,
    Task,
    WidenTask,
    scheme_in,
)

COPY_BYTES = 1 << 23
"""The most bytes that one task copies, unless the format rearranges the tensor."""
HEADER_ENTRY_BYTES = 200
"""A generous size for a tensor's entry in a shard's header, its name aside."""


@dataclass(frozen=True)
class Shard:
    """One safetensors file of the output: its name, the bytes of its header, and its whole size."""

    name: str
    header: bytes
    size: int


@dataclass(frozen=True)
class Plan:
    """All the files that a job writes, the place of each tensor in them, and the tasks that make the tensors' bytes."""

    job: Job
    manifest: OutputManifest
    tasks: list[Task]
    """The tasks, which the journal knows by their positions in this list."""
    shards: list[Shard]
    places: dict[str, tuple[int, int]]
    """Each stored tensor's shard, by its number, and its offset there."""
    placements: dict[str, Placement]
    """The stored tensors that hold each of the manifest's, if the format does not store those as they are."""
    documents: dict[str, bytes]
    """The bytes of config.json, the index and the format's own files, by name."""
    smoothed: dict[str, Scheme]
    """The layers that are to be smoothed, by name, each with the scheme that it will be computed in."""
    smoothing_file: Shard | None
    smoothing_offsets: dict[str, int]
    """The offset of each tensor in the file of the transforms."""

    @property
    def tensor_files(self) -> list[Shard]:
        """The files that are made at their full size and filled in place: the shards, and any of transforms."""
        return [*self.shards, self.smoothing_file] if self.smoothing_file else self.shards

    @property
    def files(self) -> list[str]:
        """The names of all files of the output."""
        return [*(file.name for file in self.tensor_files), *self.documents, *self.job.copied_files, RECIPE, RECORD]


def make_plan(job: Job) -> Plan:
    """Lay out a job's output, without reading a weight."""
    codecs, copied = _expert_codecs(job), _copied_tensors(job)
    manifest = _manifest(job, codecs, copied)
    placements = job.format.place(manifest.tensors, job.source.config)
    folders = _by_folder(placements) or {"": manifest.tensors}
    shards, places, indexes = _place_in_shards(folders, job.recipe.max_shard_size, always_index=job.format.cuts_ranks)
    documents = {name: json_bytes(one) for name, one in (_config_documents(job, manifest) | indexes).items()}
    tasks = list(_tasks(job, codecs, copied, placements))
    smoothed = smoothed_layers(job, manifest)
    transforms = stored_types(layer for layer in job.source.layers if layer.name in smoothed)
    smoothing_file, offsets = _lay_out(SMOOTHING, transforms) if smoothed else (None, {})
    return Plan(job, manifest, tasks, shards, places, placements, documents, smoothed, smoothing_file, offsets)


def outline(job: Job) -> OutputManifest:
    """Return a job's manifest without the tensors of the routed experts, of which a large model has 100,000."""
    return replace(_manifest(job, {}, _copied_tensors(job)), layers=_expert_codecs(job))


def tensor_bytes(job: Job) -> int:
    """Return the size of all the tensors in a job's plan. Alike layers are laid out once, so this is quick."""
    if job.format.cuts_ranks:  # each rank's folder has copies of some tensors
        return sum(shard.size - len(shard.header) for shard in make_plan(job).shards)
    manifest = outline(job)
    total = sum(tensor.nbytes for tensor in manifest.tensors.values())
    for codec, layers in Counter(manifest.layers.values()).items():
        total += layers * sum(tensor.nbytes for tensor in codec.tensors("").values())
    return total


def _expert_codecs(job: Job) -> dict[str, ExpertCodec]:
    """Return the codec of each layer in the output, by the layer's name. Layers that are alike share one."""
    codec_for = cache(job.format.codec)
    return {
        layer.name: codec_for(job.schemes[layer.name], layer.shape, _unquantized_naming(job.source, layer))
        for layer in job.source.layers
    }


def _unquantized_naming(source: Checkpoint, layer: Layer) -> ExpertNaming:
    """Return how the model's family names unquantized experts. A quantized source does not show that."""
    if source.family is None:
        return layer.codec.naming
    is_quantized = any(other.scheme.quantized for other in source.layers)
    if not is_quantized and layer.codec.naming.name in source.family.namings:
        return layer.codec.naming
    return NAMINGS[source.family.loaded_naming(source.model_type)]


def _copied_tensors(job: Job) -> dict[str, TensorType]:
    """Return the source's tensors that go into the output as they are, such as those of a vendor's own KV cache."""
    rewritten = {f"{module}.weight" for module in job.linears}
    names = list(job.source.others)
    if job.kv_cache and job.kv_cache is job.source.kv_cache:
        names += job.kv_cache.tensors
    return {name: job.source.tensors[name] for name in names if name not in rewritten}


def _manifest(job: Job, codecs: dict[str, ExpertCodec], copied: Mapping[str, TensorType]) -> OutputManifest:
    """Return every tensor of the output, and which of its modules are quantized."""
    linears, tensors, quantized = job.linears, dict(copied), {}
    for module in sorted(linears, key=natural_order):
        tensors |= {module + suffix: stored for suffix, stored in linears[module].codec.types.items()}
        if linears[module].scheme.quantized:
            quantized[module] = linears[module].scheme
    unquantized = {name: tensor for name, tensor in tensors.items() if name.rpartition(".")[0] not in quantized}
    plain = [module for module in _modules_with_a_matrix(unquantized) if module not in quantized]
    for name, codec in codecs.items():
        tensors |= codec.tensors(name)
    if job.kv_cache:
        tensors |= job.kv_cache.tensors
    in_order = {name: tensors[name] for name in sorted(tensors, key=natural_order)}
    return OutputManifest(codecs, quantized, plain, in_order, job.engine, job.kv_cache)


def _modules_with_a_matrix(tensors: Mapping[str, TensorType]) -> list[str]:
    """Return the modules that hold a matrix, and `lm_head`, which engines build even when it is tied and has none."""
    names = [name for name, tensor in tensors.items() if len(tensor.shape) > 1]
    modules = [name.removesuffix(".weight") for name in names if name.endswith(".weight") or ".experts." in name]
    return sorted({*modules, "lm_head"}, key=natural_order)


def _tasks(
    job: Job, codecs: Mapping[str, ExpertCodec], copied: Mapping[str, TensorType], placements: Mapping[str, Placement]
) -> Iterator[Task]:
    """Yield a task for each group of linear modules, piece of a copied tensor, KV-cache scale and routed expert."""
    source = job.source
    for planned in job.linear_groups:
        group = planned.group
        nbytes = sum(_module_bytes(source, module) for module in group.modules)
        first = group.modules[0]
        if planned.carried and isinstance(reader := source.linears[first].codec, WideningCodec):
            for rows in reader.pieces:
                yield WidenTask(WIDENED, planned.scheme, nbytes * len(rows) // reader.rows, first, reader, rows)
        else:
            yield LinearsTask(scheme_in(source, first), planned.scheme, nbytes, group, planned.linears)
    for name, tensor in copied.items():
        is_rearranged = name in placements and placements[name].is_rearranged
        step = max(tensor.nbytes, 1) if is_rearranged else COPY_BYTES
        for start in range(0, tensor.nbytes, step):
            yield CopyTask(name, start, min(step, tensor.nbytes - start))
    if job.kv_cache and job.calibrates_cache:
        attentions = {attention.name: attention for attention in cached_attentions(source)}
        for scale, name in job.kv_cache.scales.items():
            yield MeasuredScaleTask(name, attentions[scale.attention], scale.operand, job.kv_cache.tensors[name].nbytes)
    elif job.kv_cache and source.kv_cache:
        for scale, name in job.kv_cache.scales.items():
            if name not in copied:
                yield CacheScaleTask(name, source.kv_cache.scales[scale], job.kv_cache.tensors[name].nbytes)
    for layer in source.layers:
        codec = codecs[layer.name]
        for index in range(layer.shape.count):
            yield ExpertTask(layer.scheme, codec.scheme, layer.codec.expert_bytes, layer, index, codec)


def _module_bytes(source: Checkpoint, module: str) -> int:
    suffixes = source.linears[module].codec.types if module in source.linears else [".weight"]
    return sum(source.tensors[module + suffix].nbytes for suffix in suffixes)


def _by_folder(placements: Mapping[str, Placement]) -> Mapping[str, Mapping[str, TensorType]]:
    """Return the stored tensors of each folder, by their names there. A folder is given as the start of a path."""
    folders: dict[str, dict[str, TensorType]] = {}
    for placement in placements.values():
        for path, tensor in placement.stored.items():
            folder, slash, name = path.rpartition("/")
            folders.setdefault(folder + slash, {})[name] = tensor
    return folders


def _place_in_shards(
    folders: Mapping[str, Mapping[str, TensorType]], limit: int, always_index: bool
) -> tuple[list[Shard], dict[str, tuple[int, int]], dict[str, Json]]:
    """Return the shards, each tensor's shard number and offset, and the index of each folder that needs one."""
    shards: list[Shard] = []
    places: dict[str, tuple[int, int]] = {}
    indexes = {}
    for folder, of_folder in folders.items():
        groups = list(_split_by_size(of_folder, limit))
        weight_map: dict[str, str] = {}
        has_index = always_index or len(groups) > 1
        for number, group in enumerate(groups, start=1):
            file = f"model-{number:05}-of-{len(groups):05}.safetensors" if has_index else SINGLE_FILE
            shard, offsets = _lay_out(folder + file, group)
            places |= {folder + name: (len(shards), offset) for name, offset in offsets.items()}
            weight_map |= dict.fromkeys(group, file)
            shards.append(shard)
        if has_index:
            total = sum(tensor.nbytes for tensor in of_folder.values())
            indexes[folder + INDEX] = {"metadata": {"total_size": total}, "weight_map": weight_map}
    return shards, places, indexes


def _lay_out(name: str, tensors: Mapping[str, TensorType]) -> tuple[Shard, dict[str, int]]:
    """Return the file that holds `tensors`, and the offset of each."""
    header, offsets = build_header(tensors)
    return Shard(name, header, len(header) + sum(tensor.nbytes for tensor in tensors.values())), offsets


def _split_by_size(tensors: Mapping[str, TensorType], limit: int) -> Iterator[dict[str, TensorType]]:
    """Yield the tensors of each shard, so that no file is over `limit` bytes.

    A tensor is never split, so one that is too large gets a shard to itself.
    """
    group: dict[str, TensorType] = {}
    size = 0
    for name, tensor in tensors.items():
        needed = tensor.nbytes + len(name) + HEADER_ENTRY_BYTES
        if group and size + needed > limit:
            yield group
            group, size = {}, 0
        group[name] = tensor
        size += needed
    yield group


def _config_documents(job: Job, manifest: OutputManifest) -> dict[str, Json]:
    """Return config.json and the format's own files, which declare the output's quantization and not the source's."""
    documents = job.format.build_config(manifest, job.options)
    config = _without_quantization(job.source.config)
    if declaration := documents.pop("quantization_config", None):
        config["quantization_config"] = declaration
    return {CONFIG: edit_config(job.format.edit_config(config), job.source.model_type, manifest), **documents}


def _without_quantization(config: Json) -> Json:
    kept = {key: value for key, value in config.items() if key not in ("quantization_config", "compression_config")}
    if isinstance(kept.get("text_config"), dict):
        kept["text_config"] = _without_quantization(kept["text_config"])
    return kept
