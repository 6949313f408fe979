"""The description that `moeq inspect` gives of a checkpoint, from its headers alone."""

from contextlib import suppress
from dataclasses import asdict

from moeq.checkpoint.reader import CONFIG, Checkpoint
from moeq.checkpoint.record import read_record
from moeq.engines import ENGINES, CheckpointTraits
from moeq.errors import MoeqError
from moeq.formats.checkpoints.metadata import CheckpointMetadata
from moeq.formats.checkpoints.output_manifest import OutputManifest
from moeq.formats.schemes import SCHEMES
from moeq.json_types import Json
from moeq.pipeline.job import make_job
from moeq.pipeline.plan import tensor_bytes
from moeq.pipeline.recipe import Recipe
from moeq.pipeline.summary import describe_experts


def describe_checkpoint(checkpoint: Checkpoint) -> Json:
    """Return what a checkpoint holds, who loads it, and how large each scheme would make it."""
    record = read_record(checkpoint.folder)
    return {
        "model": checkpoint.location.model,
        "revision": checkpoint.location.revision,
        "model_type": checkpoint.model_type,
        "family": checkpoint.family.name if checkpoint.family else None,
        "bytes": checkpoint.nbytes,
        "shards": len(checkpoint.shards),
        "tensors": len(checkpoint.tensors),
        **describe_stored_experts(checkpoint),
        "other_quantized_modules": len(checkpoint.linears),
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
        "estimated_bytes": _bytes_by_scheme(checkpoint),
        "record": {key: value for key, value in asdict(record).items() if key != "shards"} if record else None,
    }


def describe_stored_experts(checkpoint: Checkpoint) -> Json:
    """Return the schemes and sizes of a checkpoint's experts, and the engines that load them."""
    engine, target, tp = made_for(checkpoint)
    return describe_experts(checkpoint.documents[CONFIG], checkpoint.format, _manifest(checkpoint, engine), target, tp)


def _bytes_by_scheme(source: Checkpoint) -> dict[str, int]:
    """Return the size of the tensors that `quantize` writes with no flag but `--scheme`, for each that it accepts."""
    sizes = {}
    for scheme in SCHEMES:
        with suppress(MoeqError):
            sizes[scheme] = tensor_bytes(make_job(source, Recipe(scheme)))
    return sizes


def traits_of(checkpoint: Checkpoint) -> CheckpointTraits:
    """Return the facts about a checkpoint that the support table is asked about."""
    return CheckpointTraits.of(checkpoint.model_type, checkpoint.format.name, _manifest(checkpoint))


def made_for(checkpoint: Checkpoint) -> tuple[str | None, str | None, int]:
    """Return the engine, the target and the tensor-parallel size that a checkpoint was made for."""
    record = read_record(checkpoint.folder)
    recipe = record.recipe if record else {}
    engine, tp = str(recipe.get("engine")), recipe.get("tp")
    if not isinstance(tp, int) or tp < 1:
        tp = 1
    laid_out_for = checkpoint.format.read_target(CheckpointMetadata(checkpoint.documents, checkpoint.tensors))
    return (engine if engine in ENGINES else None), laid_out_for or recipe.get("target"), tp


def _manifest(checkpoint: Checkpoint, engine: str | None = None) -> OutputManifest:
    codecs = {layer.name: layer.codec for layer in checkpoint.layers}
    linears = {module: linear.scheme for module, linear in checkpoint.linears.items()}
    return OutputManifest(codecs, linears, tensors=checkpoint.tensors, engine=engine, kv_cache=checkpoint.kv_cache)
