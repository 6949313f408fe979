"""`moeq verify`: the checks in order of cost, always from the written files."""

import logging
import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moeq.checkpoint.documents import Json, json_bytes
from moeq.checkpoint.location import Location, locate
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.record import ACCURACY, Record, damaged_shards, read_record
from moeq.device import choose_device
from moeq.errors import MoeqError
from moeq.formats.finite import is_finite
from moeq.verification import structure

log = logging.getLogger("moeq")

FIGURES = ("kl", "kl_standard_error", "kl_p99", "top1_agreement", "perplexity", "source_perplexity", "routing_changed")


@dataclass(frozen=True)
class Options:
    against: str | Path | None
    quick: bool
    text: str | Path | None
    tokens: int
    max_kl: float | None
    weights_only: bool
    tp: int
    ep: int
    device: str

    def __post_init__(self) -> None:
        if self.quick and (self.text or self.max_kl is not None or self.weights_only):
            raise MoeqError("--text, --max-kl and --weights-only belong to the whole-model pass. Leave out --quick.")
        if min(self.tp, self.ep) < 1 or self.tokens < 2 or not (self.max_kl is None or self.max_kl >= 0):
            raise MoeqError("--tp and --ep start from 1, --tokens from 2, and --max-kl from 0.")


def verify(model: str | Path, revision: str | None, options: Options) -> Json:
    location = locate(model, revision)
    record = read_record(location.folder)
    result: Json = {"passed": False, "checkpoint": location.model, "source": None, "scheme": None, "format": None}
    result |= {"backend": None, "problems": [], "notes": [], "layers": []}
    if not options.quick:
        result |= dict.fromkeys(FIGURES)
    if checkpoint := _open(location, record, result):
        _check(checkpoint, record, options, result)
    if options.max_kl is not None and not (result["kl"] is not None and result["kl"] <= options.max_kl):
        measured = "could not be measured" if result["kl"] is None else f"is {result['kl']:.4g}"
        result["problems"].append(f"KL from the source {measured}, and --max-kl is {options.max_kl:g}.")
    result["passed"] = not result["problems"]
    result = _without_infinities(result)
    if record and result.get("kl") is not None and location.hub_id is None:
        kept = {key: result[key] for key in ("passed", "text", "tokens", "weights_only", *FIGURES)}
        with suppress(OSError):  # a read-only checkpoint can still be verified
            (location.folder / ACCURACY).write_bytes(json_bytes({"crc32": record.shards, **kept}))
    return result


def _open(location: Location, record: Record | None, result: Json) -> Checkpoint | None:
    """One of our own outputs that cannot be opened has failed a check. Anything else is refused as input."""
    try:
        checkpoint = Checkpoint(location)
    except MoeqError as error:
        if record is None:
            raise
        result["problems"].append(str(error))
        return None
    checkpoint.fetch()
    return checkpoint


def _source(record: Record | None, options: Options, result: Json) -> Checkpoint | None:
    if options.against is not None:
        same = record is not None and str(options.against) == record.source
        return Checkpoint.open(options.against, record.revision if record and same else None)
    if record is None:
        raise MoeqError(f"moeq did not write {result['checkpoint']}, so its source is unknown. Give --against MODEL.")
    try:
        if not record.source:
            raise MoeqError("It was a local folder, whose path was not published.")
        return Checkpoint.open(record.source, record.revision)
    except MoeqError as error:
        result["notes"].append(
            f"The source is not at hand, so only checksums, structure and finite values were checked. {error} "
            "Give --against MODEL to compare values."
        )
        return None


def _check(checkpoint: Checkpoint, record: Record | None, options: Options, result: Json) -> None:
    problems, notes = result["problems"], result["notes"]
    schemes = dict.fromkeys(str(layer.codec.scheme) for layer in checkpoint.layers)
    result |= {"scheme": ", ".join(schemes), "format": checkpoint.dialect.name}
    if not options.quick:
        _check_text(record, options, result)
    source = _source(record, options, result)
    device = choose_device(options.device, worth_a_gpu=source is not None)
    damaged = damaged_shards(checkpoint.folder, record, checkpoint.shards) if record else []

    if source is None:
        for layer in checkpoint.layers:
            for index in range(layer.codec.shape.count):
                expert = checkpoint.read_expert(layer, index)
                problems += structure.stored_problems(checkpoint, layer, index, expert, ours=True)
        problems += [
            f"Module {name} is not finite."
            for name in checkpoint.linears
            if not is_finite(checkpoint.read_linear(name))
        ]
    else:
        result["source"] = source.location.model
        problems += structure.layer_mismatches(checkpoint, source)
        if not problems:
            _compare(checkpoint, source, record, device, result)
    problems += damaged
    if options.tp * options.ep > 1 and not problems:
        from moeq.verification.parallel import check_parallel

        problems += check_parallel(checkpoint, options.tp, options.ep, device)
        notes.append(f"Every layer was also run on {options.tp} tensor-parallel by {options.ep} expert-parallel ranks.")
    if not options.quick and source is not None:
        if problems:
            notes.append("The whole model was not run, since the checks before that had failed.")
        else:
            _run_whole_model(checkpoint, source, options, device, result)


def _check_text(record: Record | None, options: Options, result: Json) -> None:
    """Before the long checks, so that a bad text is refused at once."""
    from moeq.model.text import VERIFY_TEXT, text_digest

    if text_digest(options.text or VERIFY_TEXT) == (record and record.calibration_sha256):
        result["notes"].append("The text is the same one that calibrated the checkpoint, which flatters it.")
        log.warning("%s Give another --text.", result["notes"][-1])


def _compare(checkpoint: Checkpoint, source: Checkpoint, record: Record | None, device: str, result: Json) -> None:
    import torch

    from moeq.verification.quick import ExpertCheck

    rounded_nearest = record is not None and (record.method, record.source) == ("nearest", source.location.model)
    check = ExpertCheck(checkpoint, source, torch.device(device), record is not None, rounded_nearest)
    result["layers"], result["backend"] = check.run(), ", ".join(sorted(check.backends))
    result["problems"] += [*check.problems, *structure.copy_problems(checkpoint, source)]
    if record is not None:
        result["problems"] += sorted(structure.config_problems(checkpoint.config, source.config))
    if changed := structure.changed_side_files(checkpoint, source):
        result["notes"].append(f"These files are missing or differ from the source's: {', '.join(changed)}.")
    if checkpoint.family is None:
        result["notes"].append(f"model_type {checkpoint.model_type} is not listed, so its router was not run.")


def _run_whole_model(checkpoint: Checkpoint, source: Checkpoint, options: Options, device: str, result: Json) -> None:
    from moeq.model.layerwise import UnsupportedModel
    from moeq.verification.whole import compare_models

    log.info("Running both models on the text, one layer at a time.")
    try:
        figures = compare_models(checkpoint, source, options.text, options.tokens, device, options.weights_only)
    except UnsupportedModel as error:
        result["notes"].append(f"Only the quick checks were made. {error}")
        return
    for row, real in zip(result["layers"], figures.pop("layers"), strict=True):
        row |= {"real_error": real["relative_error"], "real_experts": real["experts"]}
        row["routing_changed"] = real["routing_changed"]
    text = Path(options.text).name if options.text else "moeq's model-written default text"
    result |= figures | {"text": text, "weights_only": options.weights_only}
    if not math.isfinite(figures["kl"]):
        result["problems"].append("The model's output on the text is not finite.")


def _without_infinities(value: Any) -> Any:
    """JSON has none."""
    if isinstance(value, dict):
        return {key: _without_infinities(member) for key, member in value.items()}
    if isinstance(value, list):
        return [_without_infinities(member) for member in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
