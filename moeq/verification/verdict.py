"""The verdict in words: whether the files are right and, apart from that, how much accuracy was lost."""

from collections.abc import Iterable

from moeq.display.text import counted
from moeq.verification.result import VerifyResult

USUAL_KL = {
    "fp8-tensor": {"nearest": 0.0084},
    "fp8-channel": {"nearest": 0.0085},
    "fp8-block": {"nearest": 0.0076},
    "fp8-block-ue8m0": {"nearest": 0.0093},
    "mxfp8": {"nearest": 0.0093},
    "mxfp4": {"nearest": 0.0764, "search": 0.0679, "gptq": 0.0394},
    "mxfp4-a8": {"nearest": 0.0800, "search": 0.0705, "gptq": 0.0421},
    "mxfp4-a4": {"nearest": 0.1690, "search": 0.3516, "gptq": 0.2859},
    "nvfp4-a16": {"nearest": 0.0480, "search": 0.0308, "gptq": 0.0193},
    "nvfp4": {"nearest": 0.0820, "search": 0.0693, "gptq": 0.0546},
    "w8a8": {"nearest": 0.0094},
    "w8a16": {"nearest": 0.0034},
    "w4a8": {"nearest": 0.0986, "search": 0.0839, "gptq": 0.0611},
    "w4a8-fp8": {"nearest": 0.0990, "search": 0.0884, "gptq": 0.0483},
    "w4a16": {"nearest": 0.0979, "search": 0.0850, "gptq": 0.0463},
}
"""Each scheme's KL on granite-3.1-1b-a400m and wikitext, by method. A test holds it to docs/accuracy.md."""
LOSS_WORDS = {0.001: "Negligible", 0.02: "Small", 0.15: "Moderate", 0.5: "Large"}
"""The word for a KL below each limit. On granite, 8-bit weights lose little and 4-bit ones moderately."""


def headline(result: VerifyResult) -> str:
    """Return the verdict's first line."""
    if result["problems"]:
        return f"FAILED: {counted(len(result['problems']), 'problem')}"
    text = "PASSED"
    if result["warnings"]:
        text += f" with {counted(len(result['warnings']), 'warning')}"
    if result["source"] is None:
        return f"{text}, without a source: accuracy was not measured"
    if result.get("kl") is None:
        return f"{text}, but accuracy was not measured"
    return text


def files_verdict(result: VerifyResult, has_checksums: bool) -> str:
    """Return what was shown of the files."""
    if not result["files_right"]:
        return "Not right: see the problems."
    if result["source"] is None:
        return "Whole, by their checksums, declaration and stored values. They were not compared with a source."
    if not has_checksums:
        return "Right: every tensor agrees with the source. Another tool wrote them, so there were no checksums."
    return "Right: the checksums hold, and every tensor, the config and the loader's files agree with the source."


def measured_loss(result: VerifyResult, source_is_quantized: bool) -> str:
    """Return the loss that the whole-model pass measured, in words and figures."""
    kl, agreement = result["kl"], result["top1_agreement"]
    assert kl is not None and agreement is not None
    word = next((word for limit, word in LOSS_WORDS.items() if kl < limit), "Severe")
    text = f"{word}: KL is {kl:.4f} nats a token, and the likeliest token changes {1 - agreement:.1%} of the time."
    if result["weights_only"]:
        text += " That leaves out the rounding of activations."
    if source_is_quantized:
        text += " The other model is itself quantized, so this is not the loss from the original."
    return text


def usual_loss(schemes: Iterable[str], method: str) -> str:
    """Return what these schemes cost on the one model that has been measured, or nothing if none is known."""
    costs = []
    for scheme in dict.fromkeys(schemes):
        if by_method := USUAL_KL.get(scheme):
            known = method if method in by_method else "nearest"
            costs.append(f"{by_method[known]:.4f} for {scheme} ({known})")
    return f"On granite-3.1-1b and wikitext, KL is {' and '.join(costs)}." if costs else ""
