"""The steps of `moeq compare`: open every model, run them, and rank them on each text."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.record import read_record
from moeq.comparison.result import CheckpointResult, CompareResult, LayerErrors, Ranked, TextComparison
from moeq.device import choose_device
from moeq.errors import InvalidArgument, MoeqError
from moeq.pipeline.provenance import was_calibrated_on
from moeq.verification.candidate import Candidate, check_measurable, prepare
from moeq.verification.difference import kl_difference
from moeq.verification.options import MeasureOptions
from moeq.verification.result import KlDifference, without_infinities
from moeq.verification.source import Source, identity, open_source
from moeq.verification.whole_model.compare_models import ModelComparison, OnText, compare_models


def compare_checkpoints(models: Sequence[str | Path], options: MeasureOptions) -> CompareResult:
    """Measure checkpoints on the same texts. Their files are not checked, and nothing is written to them."""
    if len(models) < 2:
        raise InvalidArgument("compare takes two checkpoints or more. For one alone, use `moeq verify`.")
    digests = options.digests
    device = choose_device(options.device)
    checkpoints = [Checkpoint.open(model, weights=False) for model in models]
    sources = [open_source(one, read_record(one.folder), options.against) for one in checkpoints]
    originals = list(map(check_measurable, checkpoints, sources))
    names = short_names(checkpoints)
    candidates = [prepare(one, original, options, device) for one, original in zip(checkpoints, originals, strict=True)]
    measured = compare_models(candidates, options, device)

    by_name = dict(zip(names, candidates, strict=True))
    texts = [
        _on_one_text(text, by_name, {name: one.texts[place] for name, one in zip(names, measured, strict=True)})
        for place, text in enumerate(options.texts)
    ]
    notes = [
        f"{name}: {note}"
        for name, candidate, source, one in zip(names, candidates, sources, measured, strict=True)
        for note in _notes_on(candidate, source, one, digests)
    ]
    if len(set(map(identity, originals))) > 1:
        notes.append("The sources differ. Each KL is the loss from its own, and says nothing of which model is better.")
    result: CompareResult = {
        "checkpoints": list(map(_describe, names, candidates, originals, measured)),
        "texts": texts,
        "weights_only": options.weights_only,
        "notes": notes,
    }
    return without_infinities(result)


def short_names(checkpoints: Sequence[Checkpoint]) -> list[str]:
    """Return, for each checkpoint, the shortest end of its path or Hub id that tells it from the others."""
    identities = list(map(identity, checkpoints))
    if len(set(identities)) < len(identities):
        twice = max(identities, key=identities.count)[0]
        raise InvalidArgument(f"{twice} is given twice. Give each checkpoint once.")
    models = [model for model, _ in identities]
    paths = [
        Path(f"{model}@{revision:.8}" if models.count(model) > 1 else model).parts for model, revision in identities
    ]
    names = []
    for parts in paths:
        lengths = range(1, len(parts) + 1)
        length = next((n for n in lengths if sum(other[-n:] == parts[-n:] for other in paths) == 1), len(parts))
        names.append(str(Path(*parts[-length:])))
    return names


def _describe(name: str, candidate: Candidate, source: Checkpoint, measured: ModelComparison) -> CheckpointResult:
    checkpoint, arithmetic = candidate.checkpoint, candidate.arithmetic
    return {
        "name": name,
        "checkpoint": checkpoint.location.model,
        "source": source.location.model,
        "bytes": checkpoint.nbytes,
        "scheme": ", ".join(dict.fromkeys(str(layer.scheme) for layer in checkpoint.layers)),
        "format": checkpoint.format.name,
        "engine": arithmetic.engine,
        "hardware": arithmetic.hardware,
        "arithmetic": arithmetic.operands,
        "first_tokens": measured.first_tokens,
    }


def _notes_on(
    candidate: Candidate, source: Source, measured: ModelComparison, digests: Mapping[str, str]
) -> Iterator[str]:
    """Yield what flatters one checkpoint's figures, or is hidden by them."""
    record = read_record(candidate.checkpoint.folder)
    for text, digest in digests.items():
        if record and was_calibrated_on(record, digest):
            yield f"{text} calibrated it, which flatters it."
    if source.is_quantized:
        yield "Its source is itself quantized, so this is not the loss from the original."
    if source.named_by == "card":
        yield from source.notes
    elif source.notes:
        yield "--against is not the model that it was made from."
    if candidate.arithmetic.note:
        yield candidate.arithmetic.note
    yield from measured.problems


def _on_one_text(text: str, candidates: Mapping[str, Candidate], results: Mapping[str, OnText]) -> TextComparison:
    for name, result in results.items():
        if result.series is None:
            raise MoeqError(f"{name} has no lm_head, and so no KL to rank it by. `moeq verify` compares its layers.")
    order = sorted(results, key=lambda name: results[name].figures["kl"] or 0)

    def difference(name: str, other: str) -> KlDifference | None:
        ours, theirs = results[name].series, results[other].series
        return kl_difference(ours, theirs) if ours and theirs and name != other else None

    ranking: list[Ranked] = [
        {
            "name": name,
            "tokens": results[name].tokens,
            **results[name].figures,
            "against_best": difference(name, order[0]),
            "against_previous": difference(name, order[max(place - 1, 0)]),
        }
        for place, name in enumerate(order)
    ]
    errors: dict[int, dict[str, float]] = defaultdict(dict)
    for name in order:
        for layer, on_text in zip(candidates[name].checkpoint.layers, results[name].layers, strict=True):
            errors[layer.index][name] = max(errors[layer.index].get(name, 0), on_text.relative_error)
    layers: list[LayerErrors] = [{"index": index, "errors": of_each} for index, of_each in errors.items()]
    return {"text": text, "ranking": ranking, "layers": sorted(layers, key=_spread, reverse=True)}


def _spread(layer: LayerErrors) -> float:
    largest, smallest = max(layer["errors"].values()), min(layer["errors"].values())
    return largest if math.isinf(largest) else largest - smallest
