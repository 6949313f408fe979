"""The plan: from headers alone, every output tensor's shard and offset, and the tasks that fill them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from statistics import mode

from moeq.checkpoint.documents import json_bytes
from moeq.checkpoint.header import build_header
from moeq.checkpoint.index import INDEX, SINGLE_FILE
from moeq.checkpoint.layers import Layer, Linear, natural_order
from moeq.checkpoint.reader import CONFIG, Checkpoint
from moeq.checkpoint.record import ACCURACY, RECIPE, RECORD
from moeq.engines import FormatChoice, edit_config
from moeq.formats.checkpoints.base import CheckpointFormat
from moeq.formats.checkpoints.output_manifest import OutputManifest
from moeq.formats.checkpoints.registry import SIDE_FILES
from moeq.formats.dtypes import TensorType
from moeq.formats.naming import NAMINGS, ExpertNaming
from moeq.json_types import Json
from moeq.pipeline.layer_schemes import choose_for_converting, choose_for_quantizing, choose_linears
from moeq.pipeline.recipe import DEFAULT_TEXT, Recipe
from moeq.pipeline.tasks import CopyTask, ExpertTask, LinearsTask, Task

COPY_BYTES = 1 << 23
REWRITTEN = (CONFIG, INDEX, RECORD, RECIPE, ACCURACY, *SIDE_FILES)


@dataclass(frozen=True)
class Shard:
    name: str
    header: bytes
    size: int


@dataclass(frozen=True)
class Plan:
    source: Checkpoint
    recipe: Recipe
    lossless: bool
    format: CheckpointFormat
    manifest: OutputManifest
    tasks: list[Task]
    shards: list[Shard]
    places: dict[str, tuple[int, int]]
    """Each tensor's shard, by its number, and its offset there."""
    documents: dict[str, bytes]
    """config.json, the index and the format's own files."""
    side_files: list[str]
    """The files that are copied from the source."""

    @property
    def files(self) -> list[str]:
        """Every file of the output."""
        return [*(shard.name for shard in self.shards), *self.documents, *self.side_files, RECIPE, RECORD]

    @property
    def calibrated(self) -> list[str]:
        """The layers that need a pass over text."""
        schemes = {block: codec.scheme for block, codec in self.manifest.layers.items() if not self.lossless}
        rounds_nearest = self.recipe.chosen_method == "nearest"
        return [
            block for block, scheme in schemes.items() if scheme.static or (scheme.quantized and not rounds_nearest)
        ]

    @property
    def scheme_name(self) -> str:
        """The commonest."""
        return mode(codec.scheme.name for codec in self.manifest.layers.values())

    @property
    def reads_text(self) -> bool:
        return bool(self.calibrated or self.recipe.bits)

    @property
    def calibration_text(self) -> str | Path:
        from moeq.modeling.text.files import CALIBRATION_TEXT

        return CALIBRATION_TEXT if self.recipe.calibration in (None, DEFAULT_TEXT) else str(self.recipe.calibration)

    @cached_property
    def calibration_sha256(self) -> str | None:
        """The digest of the calibration text, if the plan reads one."""
        if not self.reads_text:
            return None
        from moeq.modeling.text.digest import text_digest

        return text_digest(self.calibration_text)


def make_plan(source: Checkpoint, recipe: Recipe, lossless: bool = False) -> Plan:
    choice = (choose_for_converting if lossless else choose_for_quantizing)(source, recipe)
    codec_for = cache(choice.format.codec)
    tensors: dict[str, TensorType] = {}
    tasks: list[Task] = []

    linears: dict[str, Linear] = {}
    for group in choose_linears(source, recipe, choice, lossless):
        linears |= group
        tasks.append(LinearsTask(tuple(group.items()), sum(_module_bytes(source, module) for module in group)))
    for module, linear in linears.items():
        tensors |= {module + suffix: stored for suffix, stored in linear.codec.types.items()}
    for name in source.others:
        if not (name.endswith(".weight") and name.removesuffix(".weight") in linears):
            tensors[name] = tensor = source.tensors[name]
            starts = range(0, tensor.nbytes, COPY_BYTES)
            tasks += [CopyTask(name, start, min(COPY_BYTES, tensor.nbytes - start)) for start in starts]
    quantized = {module: linears[module].scheme for module in sorted(linears, key=natural_order)}
    quantized = {module: scheme for module, scheme in quantized.items() if scheme.quantized}
    copies = {name: tensor for name, tensor in tensors.items() if name.rpartition(".")[0] not in quantized}
    plain = [module for module in _modules_with_a_matrix(copies) if module not in quantized]

    layers = {}
    for layer, scheme in zip(source.layers, choice.schemes, strict=True):
        layers[layer.name] = codec = codec_for(scheme, layer.shape, _home_naming(source, layer))
        tensors |= codec.tensors(layer.name)
        tasks += [ExpertTask(layer, index, codec, layer.codec.expert_bytes) for index in range(codec.shape.count)]

    tensors = {name: tensors[name] for name in sorted(tensors, key=natural_order)}
    manifest = OutputManifest(layers, quantized, plain, tensors, choice.engine)
    shards, places = _shard(tensors, recipe.max_shard_size)
    documents = _documents(source, choice, manifest)
    if len(shards) > 1:
        total = sum(tensor.nbytes for tensor in tensors.values())
        weight_map = {name: shards[places[name][0]].name for name in tensors}
        documents[INDEX] = {"metadata": {"total_size": total}, "weight_map": weight_map}
    written = {name: json_bytes(document) for name, document in documents.items()}
    copied = [name for name in source.side_files.sizes if name not in REWRITTEN]
    return Plan(source, recipe, lossless, choice.format, manifest, tasks, shards, places, written, copied)


def _module_bytes(source: Checkpoint, module: str) -> int:
    suffixes = source.linears[module].codec.types if module in source.linears else [".weight"]
    return sum(source.tensors[module + suffix].nbytes for suffix in suffixes)


def _modules_with_a_matrix(tensors: Mapping[str, TensorType]) -> list[str]:
    """Engines build `lm_head` even when it is tied, and so has no tensor."""
    names = [name for name, tensor in tensors.items() if len(tensor.shape) > 1]
    modules = [name.removesuffix(".weight") for name in names if name.endswith(".weight") or ".experts." in name]
    return sorted({*modules, "lm_head"}, key=natural_order)


def _home_naming(source: Checkpoint, layer: Layer) -> ExpertNaming:
    """The form in which the family keeps unquantized experts. Quantizing unstacks them, so it is looked up."""
    found, family = layer.codec.naming, source.family
    if family is None or (found.name in family.namings and not any(one.scheme.quantized for one in source.layers)):
        return found
    return NAMINGS[family.namings[0]]


def _shard(tensors: Mapping[str, TensorType], limit: int) -> tuple[list[Shard], dict[str, tuple[int, int]]]:
    groups = list(_fill(tensors, limit))
    shards, places = [], {}
    for number, group in enumerate(groups):
        header, offsets = build_header(group)
        name = f"model-{number + 1:05}-of-{len(groups):05}.safetensors" if len(groups) > 1 else SINGLE_FILE
        shards.append(Shard(name, header, len(header) + sum(tensor.nbytes for tensor in group.values())))
        places.update({tensor: (number, offset) for tensor, offset in offsets.items()})
    return shards, places


def _fill(tensors: Mapping[str, TensorType], limit: int) -> Iterable[dict[str, TensorType]]:
    """The limit is for whole files. A tensor is never split, so one that is too large gets a shard to itself."""
    group: dict[str, TensorType] = {}
    size = 0
    for name, tensor in tensors.items():
        needed = tensor.nbytes + len(name) + 200  # its entry in the header, generously
        if group and size + needed > limit:
            yield group
            group, size = {}, 0
        group[name], size = tensor, size + needed
    yield group


def _documents(source: Checkpoint, choice: FormatChoice, manifest: OutputManifest) -> dict[str, Json]:
    documents = choice.format.build_config(manifest, choice.options)
    config = _without_quantization(source.config)
    if declaration := documents.pop("quantization_config", None):
        config["quantization_config"] = declaration
    return {CONFIG: edit_config(config, source.model_type, manifest), **documents}


def _without_quantization(config: Json) -> Json:
    kept = {key: value for key, value in config.items() if key not in ("quantization_config", "compression_config")}
    if isinstance(kept.get("text_config"), dict):
        kept["text_config"] = _without_quantization(kept["text_config"])
    return kept
