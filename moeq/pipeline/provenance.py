"""The record of a job, which becomes moeq.json: the output's origin, and the recipe that makes it again from there."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import mode

from moeq.checkpoint.fingerprint import source_fingerprint
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.record import Record, read_record
from moeq.errors import MoeqError
from moeq.formats.schemes import SCHEMES, Scheme
from moeq.json_types import Json
from moeq.modeling.text.calibration_set import CalibrationSet
from moeq.modeling.text.digest import text_digest
from moeq.modeling.text.files import CALIBRATION_TEXT, TextPath
from moeq.modeling.text.sources import DEFAULT_TEXT
from moeq.pipeline.job import Job
from moeq.pipeline.recipe import Recipe, saved_recipe
from moeq.version import __version__


def make_record(job: Job) -> Record:
    """Return the record of a job's output, still without checksums.

    A conversion rounds nothing, so it keeps the origin and the method of the checkpoint that it reads.
    """
    earlier = _source_record(job)
    through_links = set(job.source.side_files.linked)
    if earlier:
        through_links.update(earlier.linked_files)
    linked = [name for name in job.copied_files if name in through_links]
    if job.lossless and earlier:
        original = saved_recipe(earlier.recipe)
        recipe = _with_choices_spelled_out(original, job)
        return replace(
            earlier, scheme=str(recipe.scheme), recipe=recipe.to_json(), moeq_version=__version__, linked_files=linked
        )
    recipe = _with_choices_spelled_out(job.recipe, job)
    return Record(
        source=job.source.location.model,
        revision=job.source.location.revision,
        scheme=str(recipe.scheme),
        method="unknown" if job.lossless else recipe.chosen_method,
        calibration_sha256=job.calibration_sha256,
        recipe=recipe.to_json(),
        shards={},
        linked_files=linked,
        source_fingerprint=job.source_fingerprint,
    )


def changed_inputs(record: Record, source: Checkpoint | None) -> list[str]:
    """Return a message for a local source, and for each local calibration text, that is not what the record names."""
    changes = []
    if source and _is_another_model(source, record):
        if source.location.model == record.source:
            changes.append(f"The source, {record.source}, has changed since the checkpoint was made from it.")
        else:
            changes.append(f"{source.location.model} is not the model that the checkpoint was made from.")
    for text, digest in _local_texts(record).items():
        if text != CALIBRATION_TEXT and _digest_now(text, record) != digest:
            changes.append(f"The calibration text {text} has changed since the checkpoint was calibrated on it.")
    return changes


def was_calibrated_on(record: Record, digest: str) -> bool:
    """Return whether the text with this `text_digest` is among a record's calibration texts."""
    return digest in (record.calibration_sha256 or "").split()


def calibration_at_hand(record: Record) -> CalibrationSet | None:
    """Return those of a record's calibration texts that are on this disk, unchanged, or None if none is.

    They give every token that calibration read of them, and more if another text is missing.
    """
    texts = [text for text, digest in _local_texts(record).items() if _digest_now(text, record) == digest]
    return replace(saved_recipe(record.recipe).calibration_set(), texts=texts) if texts else None


def _is_another_model(source: Checkpoint, record: Record) -> bool:
    """Return whether a local model lacks the record's fingerprint. One on the Hub would cost a request a matrix."""
    if record.source_fingerprint is None or source.location.hub_id:
        return False
    return source_fingerprint(source) != record.source_fingerprint


def _local_texts(record: Record) -> dict[TextPath, str]:
    """Return the recorded digest of each calibration text that is a file on this disk."""
    names = saved_recipe(record.recipe).calibration or [DEFAULT_TEXT]
    paths = (CALIBRATION_TEXT if name == DEFAULT_TEXT else Path(str(name)) for name in names)
    digests = (record.calibration_sha256 or "").split()
    return {
        path: digest
        for path, digest in zip(paths, digests, strict=False)
        if path.is_absolute() and os.access(path, os.R_OK)
    }


def _digest_now(text: TextPath, record: Record) -> str | None:
    with suppress(MoeqError):
        return text_digest(text, record.recipe.get("text_column"))
    return None


def _source_record(job: Job) -> Record | None:
    """Return the source's own record. Only a conversion relies on it: to `quantize`, moeq.json may be any file."""
    try:
        return read_record(job.source.folder)
    except MoeqError:
        if job.lossless:
            raise
        return None


def _with_choices_spelled_out(recipe: Recipe, job: Job) -> Recipe:
    """Return `recipe` with the job's format and schemes written in, so that it holds whatever later tables pick."""
    schemes = {layer.index: job.schemes[layer.name] for layer in job.source.layers}
    without_own_rule = [scheme for index, scheme in schemes.items() if index not in recipe.layers]
    default = mode(without_own_rule or schemes.values())
    settings, layers = _scheme_settings(default), {}
    for index, scheme in schemes.items():
        if scheme != default:
            layers[index] = _scheme_settings(scheme)
            if layers[index]["scheme"] == settings["scheme"]:  # it would inherit the group size
                layers[index]["group_size"] = scheme.weights.block[1]
    renamed = {recipe.scheme: settings["scheme"]}  # modules in the experts' scheme got the same variant of it
    modules = {
        name: rule | {"scheme": renamed.get(rule["scheme"], rule["scheme"])} for name, rule in recipe.modules.items()
    }
    return replace(
        recipe,
        shared_experts=recipe.shared_experts or job.shared_as_routed,
        dense=recipe.dense and renamed.get(recipe.dense, recipe.dense),
        modules=modules,
        kv_cache=job.recipe.kv_cache or recipe.kv_cache,
        scheme=settings["scheme"],
        group_size=settings.get("group_size"),
        layers=layers,
        static_activations=recipe.static_activations
        or any(scheme.static and not SCHEMES[scheme.name].static for scheme in schemes.values()),
        target=job.kernel_target or job.recipe.target,
        engine=job.engine,
        format=None if job.kernel_target else job.format.name,
        tp=job.recipe.tp,
        max_shard_size=job.recipe.max_shard_size,
    )


def _scheme_settings(scheme: Scheme) -> Json:
    """Return the keys by which a recipe names a scheme: `scheme`, and `group_size` if that is not the preset's."""
    preset = SCHEMES.get(scheme.name, SCHEMES["bf16"])
    if preset.takes_group_size(scheme.weights.block[1]) and scheme.weights.block != preset.weights.block:
        return {"scheme": preset.name, "group_size": scheme.weights.block[1]}
    return {"scheme": preset.name}
