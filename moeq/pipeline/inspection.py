"""`moeq inspect` and `moeq list`: what a checkpoint holds, and what the tables offer."""

from collections.abc import Callable, Mapping
from dataclasses import asdict

from moeq import engines
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.record import Record, read_record
from moeq.errors import look_up
from moeq.families import FAMILIES
from moeq.formats import targets
from moeq.formats.checkpoints.base import CheckpointMetadata, OutputManifest
from moeq.formats.checkpoints.native import Native
from moeq.formats.checkpoints.registry import FORMATS
from moeq.formats.schemes import ALIASES, SCHEMES, QuantSpec
from moeq.json_types import Json
from moeq.pipeline.recipe import built_in_recipes
from moeq.pipeline.summary import describe_experts


def describe_checkpoint(checkpoint: Checkpoint) -> Json:
    codecs = {layer.name: layer.codec for layer in checkpoint.layers}
    linears = {module: linear.scheme for module, linear in checkpoint.linears.items()}
    declared = CheckpointMetadata(checkpoint.documents, checkpoint.tensors).quantization
    target = declared.get("target") if isinstance(checkpoint.format, Native) else None
    record = read_record(checkpoint.folder)
    engine, tp = _made_for(record)
    manifest = OutputManifest(codecs, linears, tensors=checkpoint.tensors, engine=engine)
    experts = describe_experts(checkpoint.config, checkpoint.format, manifest, target, tp)
    rest = checkpoint.nbytes - experts["expert_bytes"]
    return {
        "model": checkpoint.location.model,
        "revision": checkpoint.location.revision,
        "model_type": checkpoint.model_type,
        "family": checkpoint.family and checkpoint.family.name,
        "bytes": checkpoint.nbytes,
        "shards": len(checkpoint.shards),
        "tensors": len(checkpoint.tensors),
        **experts,
        "other_quantized_modules": len(linears),
        "layers": [
            {
                "name": layer.name,
                "index": layer.index,
                "experts": layer.shape.count,
                "hidden_size": layer.shape.hidden,
                "intermediate_size": layer.shape.intermediate,
                "storage": layer.codec.naming.name,
                "scheme": str(layer.scheme),
            }
            for layer in checkpoint.layers
        ],
        "estimated_bytes": {
            name: rest + round(experts["expert_weights"] * _bits_per_weight(scheme.weights) / 8)
            for name, scheme in SCHEMES.items()
        },
        "record": record and {key: value for key, value in asdict(record).items() if key != "shards"},
    }


def _made_for(record: Record | None) -> tuple[str | None, int]:
    """Returns the engine and the tensor-parallel size that the recorded recipe names."""
    recipe = record.recipe if record else {}
    engine, tp = str(recipe.get("engine")), recipe.get("tp")
    return engine if engine in engines.ENGINES else None, tp if isinstance(tp, int) and tp > 0 else 1


def _bits_per_weight(spec: QuantSpec) -> float:
    """Returns the bits of a code and its share of a scale. A whole row's or matrix's scale is too small to count."""
    block = spec.block[0] * spec.block[1]
    return spec.element.bits + (spec.scale.bits / block if spec.scale and block else 0)


def _spec_text(spec: QuantSpec | None, row: str) -> str:
    if spec is None or spec.scale is None:
        return spec.element.name if spec else "16-bit"
    rows, columns = spec.block
    block = f"{rows}x{columns}" if rows > 1 else columns or ("tensor" if spec.per_tensor else row)
    text = f"{spec.element.name}, {spec.scale.name} scale per {block}"
    if spec.has_global_scale:
        text += ", fp32 global scale"
    if spec.static:
        text += ", calibrated"
    return text


def _schemes() -> list[Json]:
    return [
        {
            "name": name,
            "aliases": [alias for alias, meaning in ALIASES.items() if meaning == name],
            "bits": round(_bits_per_weight(scheme.weights), 3),
            "weights": _spec_text(scheme.weights, "row"),
            "activations": _spec_text(scheme.activations, "token"),
        }
        for name, scheme in SCHEMES.items()
    ]


def _targets() -> list[Json]:
    return [
        {
            "name": name,
            "aliases": [alias for alias, meaning in targets.ALIASES.items() if meaning == name],
            "chips": target.chips,
            "schemes": [scheme for scheme in SCHEMES if scheme in target.kernels],
        }
        for name, target in targets.TARGETS.items()
    ]


def _families() -> list[Json]:
    return [{"name": one.name, "model_types": list(one.model_types), "storage": list(one.namings)} for one in FAMILIES]


def _recipes() -> list[Json]:
    """A recipe's first line is a comment that says what it is for."""
    first_lines = {name: path.read_text("utf-8").partition("\n")[0] for name, path in built_in_recipes().items()}
    return [{"name": name, "purpose": line.lstrip("# ")} for name, line in first_lines.items()]


LISTS: dict[str, Callable[[], list[Json]]] = {
    "schemes": _schemes,
    "targets": _targets,
    "engines": engines.support_rows,
    "families": _families,
    "recipes": _recipes,
}


def list_rows(what: str) -> list[Json]:
    return look_up("list", what, LISTS, {name[:-1]: name for name in LISTS} | {"family": "families"})()


def names_in(what: str) -> list[str]:
    """For shell completion."""
    tables: dict[str, Mapping] = {"targets": targets.TARGETS, "engines": engines.ENGINES, "formats": FORMATS}
    return list(tables[what] if what in tables else built_in_recipes())
