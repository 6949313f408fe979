"""The verdict in words: whether the files are right and, apart from that, how much accuracy was lost."""

from moeq.display.text import counted
from moeq.display.verification import arithmetic_text
from moeq.engines.usual_kl import USUAL_KL
from moeq.formats.schemes import identify
from moeq.verification.findings import Findings
from moeq.verification.result import Verdict

LOSS_WORDS = {0.001: "Negligible", 0.02: "Small", 0.15: "Moderate", 0.5: "Large"}
"""The verdict's word for a KL below each limit. On granite, 8-bit weights lose little and 4-bit ones moderately."""


def build_verdict(findings: Findings) -> Verdict:
    """Return the three lines that end a verify: PASSED or FAILED, the state of the files, and the loss."""
    loss = f"{_measured_loss(findings)} {_usual_loss(findings)}".strip()
    return {"headline": _headline(findings), "files": _files_verdict(findings), "loss": loss}


def _headline(findings: Findings) -> str:
    if findings.problems:
        return f"FAILED: {counted(len(findings.problems), 'problem')}"
    text = "PASSED"
    if findings.warnings:
        text += f" with {counted(len(findings.warnings), 'warning')}"
    if findings.source.original is None:
        return f"{text}, without a source: accuracy was not measured"
    if findings.kl is None:
        return f"{text}, but accuracy was not measured"
    return text


def _files_verdict(findings: Findings) -> str:
    if not findings.files_right:
        return "Not right: see the problems."
    if findings.source.has_same_codes:
        return "Whole, and the same as what was converted. They were not compared with a source."
    if findings.source.model is None:
        by = "checksums" if findings.record else "structure"
        return f"Whole, by their {by}, declaration and stored values. They were not compared with a source."
    if findings.changed_tensors and not findings.changes_judged:
        return "Right as far as they were judged: see the warning."
    if findings.is_transformed:
        return "Right: another tool transformed the weights, and the layers compute what the source's do."
    if findings.record is None:
        return "Right: every tensor agrees with the source. Another tool wrote them, so there were no checksums."
    return "Right: the checksums hold, and every tensor, the config and the loader's files agree with the source."


def _measured_loss(findings: Findings) -> str:
    """Return the loss that the whole-model pass measured, in words and figures, or why there is none."""
    figures = findings.worst_text.figures if findings.texts else {}
    kl, perplexity = figures.get("kl"), figures.get("perplexity")
    if kl is None:
        alone = f" Its own perplexity is {perplexity:.2f}." if perplexity and "kl" not in figures else ""
        return f"Not measured, since {findings.why_unmeasured}.{alone}"
    word = next((word for limit, word in LOSS_WORDS.items() if kl < limit), "Severe")
    worst_of = f", the worst of {len(findings.texts)} texts" if findings.texts[1:] else ""
    text = f"{word}: KL is {kl:.4f} on {findings.worst_text.name}{worst_of}."
    arithmetic = findings.arithmetic
    if findings.options.weights_only:
        text += " That is for the stored weights alone, and leaves out the rounding of activations."
    else:
        text += f" That is for {arithmetic_text(arithmetic.operands, arithmetic.engine, arithmetic.hardware)}."
    if findings.source.is_quantized:
        text += " The other model is itself quantized, so this is not the loss from the original."
    if findings.worst_text.is_calibration:
        text += " The text calibrated the checkpoint, which flatters it."
    return text


def _usual_loss(findings: Findings) -> str:
    """Return a sentence on the KL that the computed schemes give granite, or nothing if none was measured."""
    computed = findings.arithmetic_on_text.schemes.values()
    method = findings.record.method if findings.record else "nearest"
    costs = []
    for scheme in dict.fromkeys(identify(scheme.weights, scheme.activations).name for scheme in computed):
        if scheme in USUAL_KL:
            measured_method = method if method in USUAL_KL[scheme] else "nearest"
            costs.append(f"{USUAL_KL[scheme][measured_method]:.4f} for {scheme} ({measured_method})")
    if not costs:
        return ""
    dense = findings.arithmetic.dense
    reach = ", with only the experts quantized" if dense.schemes or dense.cache else ""
    return f"KL depends on the text. On wikitext, granite-3.1-1b has {' and '.join(costs)}{reach}."
