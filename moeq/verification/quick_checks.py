"""The checks that need no text: every file, tensor and expert, by itself and against the source's."""

import torch

from moeq.checkpoint.accuracy import ANY_VERIFY
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.record import damaged_shards
from moeq.display.text import counted
from moeq.errors import MoeqError
from moeq.families import UnknownActivation, activation_of
from moeq.verification.declaration.check import declaration_problems
from moeq.verification.findings import Findings
from moeq.verification.layers.compare_experts import ExpertComparison
from moeq.verification.layers.compare_linears import linear_differences
from moeq.verification.structure.kv_cache import kv_cache_problems
from moeq.verification.structure.side_files import SideFileComparison, changed_since_written, unreadable_files
from moeq.verification.structure.stored_values import StoredValueCheck
from moeq.verification.structure.tensors import (
    Difference,
    copy_differences,
    dropped_prediction_layers,
    layer_mismatches,
    loading_problems,
)
from moeq.verification.transforms.discovery import embedding_name, find_transforms
from moeq.verification.transforms.other_tensors import explained_names, maybe_transformed, router_problems
from moeq.verification.transforms.recorded import with_recorded_smoothing


def check_files(findings: Findings, checkpoint: Checkpoint, device: torch.device) -> None:
    """Make the quick checks. The checksums' problems come last, since the others say more of what is wrong."""
    record, source = findings.record, findings.source
    finds_oddities = source.model is None or source.is_quantized  # such a source may have the same damage
    stored_values = StoredValueCheck(checkpoint, written_by_moeq=record is not None, finds_oddities=finds_oddities)
    differences = []
    if source.model is not None:
        differences = _compare_with_source(findings, stored_values, source.model, device)
        findings.source_passed_as_copy = not (differences or source.is_quantized)
    if differences:
        findings.fail(source.changes, shown_by=None, of_files=False)
    else:
        findings.warnings += source.changes
    findings.fail(stored_values.problems(), ANY_VERIFY)
    findings.fail(differences, findings.quick_checks())
    if finds_oddities:
        oddities = list(stored_values.oddities())
        findings.fail((oddity.message for oddity in oddities if oddity.is_damage), ANY_VERIFY)
        findings.warnings += [oddity.message for oddity in oddities if not oddity.is_damage]
    findings.fail(loading_problems(checkpoint), ANY_VERIFY)
    findings.fail(declaration_problems(checkpoint), ANY_VERIFY)
    findings.fail(unreadable_files(checkpoint), ANY_VERIFY)
    if record is not None:
        findings.fail(damaged_shards(checkpoint.folder, record, checkpoint.shards), ANY_VERIFY)
        if source.model is None or findings.is_another_tools:
            findings.fail(changed_since_written(checkpoint, record), ANY_VERIFY)


def _compare_with_source(
    findings: Findings, stored_values: StoredValueCheck, source: Checkpoint, device: torch.device
) -> list[str]:
    """Compare every tensor and side file with the source's, and return a message for each that is too far off."""
    checkpoint, is_another_tools = stored_values.checkpoint, findings.is_another_tools
    if mismatches := layer_mismatches(checkpoint, source):
        return mismatches

    record = None if is_another_tools else findings.record
    if record is not None:
        try:
            source, findings.transforms = with_recorded_smoothing(checkpoint, record, source)
        except MoeqError as error:
            return [str(error)]
    is_rtn = record is not None and record.method == "nearest" and findings.source.is_recorded
    transforms = find_transforms(checkpoint, source, device) if is_another_tools else None
    experts = ExpertComparison(stored_values, source, findings.arithmetic.schemes, device, is_rtn, transforms)
    findings.layers = experts.run()
    findings.backend = ", ".join(sorted(experts.backends))

    side_files = SideFileComparison(checkpoint, source, record)
    side_files.run()
    findings.warnings += experts.warnings + side_files.warnings
    findings.notes += side_files.notes + _notes_on_what_ran(checkpoint, source)
    tied_head = embedding_name(source) if is_another_tools else None
    differences = [
        *linear_differences(checkpoint, source, device, is_rtn),
        *map(Difference, experts.problems),
        *copy_differences(checkpoint, source, allow_casts=is_another_tools, embedding=tied_head),
        *map(Difference, kv_cache_problems(checkpoint, source, record, findings.source.is_recorded)),
        *map(Difference, side_files.problems),
    ]
    if transforms is None:
        return [difference.message for difference in differences]
    findings.transforms, findings.transformed_experts = transforms, experts.transformed
    if dropped := dropped_prediction_layers(checkpoint, source):
        findings.warnings.append("The source's layers of multi-token prediction were left out, so none can be served.")
        differences = [difference for difference in differences if difference.missing not in dropped]
    return _not_transformed(findings, checkpoint, source, differences)


def _not_transformed(
    findings: Findings, checkpoint: Checkpoint, source: Checkpoint, differences: list[Difference]
) -> list[str]:
    """Return the messages of the differences that no transform explains, and keep the doubtful ones for the text."""
    transforms = findings.transforms
    explained = explained_names(checkpoint, source, transforms)
    changed = [one.values_of for one in differences if one.values_of and one.values_of not in explained]
    findings.changed_tensors = maybe_transformed(changed, checkpoint, transforms)
    if findings.transformed_experts:
        kind = "rotation" if transforms.stream.is_changed else "smoothing"
        findings.notes.append(
            f"The weights of {counted(findings.transformed_experts, 'expert')} differ from the source's, as after "
            f"{kind}. They were judged by what they compute, with activations unrounded on the random tokens."
        )
    excused = explained.union(findings.changed_tensors)
    messages = [difference.message for difference in differences if difference.values_of not in excused]
    return [*messages, *router_problems(checkpoint, source, transforms)]


def _notes_on_what_ran(checkpoint: Checkpoint, source: Checkpoint) -> list[str]:
    notes = []
    try:
        activation_of(source.config, source.layers[0].index)
    except UnknownActivation:
        notes.append("moeq cannot run this model's activation, so both sides' experts were run with SiLU.")
    if checkpoint.family is None:
        notes.append(f"model_type {checkpoint.model_type!r} is not listed, so its router was not run.")
    elif checkpoint.family.routing is None:
        notes.append(f"FusedMoE has no router for {checkpoint.family.name}, so the experts ran without one.")
    return notes
