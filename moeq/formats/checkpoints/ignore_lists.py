"""The names under which a config lists the modules that stay unquantized."""

import re
from collections.abc import Iterable

from moeq.errors import MoeqError
from moeq.formats.checkpoints.output_manifest import OutputManifest

EXPERTS_MODULE = re.compile(r".*\.experts(?=\.|$)")
"""The pattern of the start of a name inside an MoE layer's experts, up to and including `.experts`."""
FUSED_NAMES = {"q_proj": "qkv_proj", "gate_proj": "gate_up_proj", "q_a_proj": "fused_qkv_a_proj"}
"""The module into which engines join each of these and its siblings. Not every model of theirs looks up the parts."""
ENGINE_SPELLINGS = {".mamba.": ".mixer."}
"""The pieces of module names that vLLM and SGLang spell otherwise, with their spelling.

A module that an engine does not find in the list has its weights taken for codes.
"""


def ignored_experts(manifest: OutputManifest) -> list[str]:
    """Return `<prefix>.experts` for each unquantized MoE layer, those of prediction layers and towers included."""
    names = {f"{prefix}.experts" for prefix, codec in manifest.layers.items() if not codec.scheme.quantized}
    for module in manifest.plain:
        if experts := _whole_experts(module, manifest):
            names.add(experts)
    return sorted(names)


def _whole_experts(module: str, manifest: OutputManifest) -> str | None:
    """Return the experts that an unquantized module is part of, or None if it only lies beside quantized ones."""
    experts = EXPERTS_MODULE.match(module)
    codec = manifest.layers.get(experts[0].removesuffix(".experts")) if experts else None
    return None if experts is None or (codec and codec.scheme.quantized) else experts[0]


def modules_among_experts(manifest: OutputManifest) -> list[str]:
    """Return the unquantized linear modules that lie among quantized experts, as those of a second bank do."""
    among = (module for module in manifest.plain if EXPERTS_MODULE.match(module))
    return [
        module for module in among if f"{module}.weight" in manifest.tensors and not _whole_experts(module, manifest)
    ]


def refuse_modules_among_experts(manifest: OutputManifest) -> None:
    """Refuse such modules, for a format in which engines take a name below the experts' to mean all of them."""
    if modules := modules_among_experts(manifest):
        raise MoeqError(
            f"{modules[0]} stays unquantized among quantized experts, and engines would misread this format's way to "
            "say so. Use --format compressed-tensors, or --target with no --engine."
        )


def ignored_modules(manifest: OutputManifest) -> list[str]:
    """Return the full name of each unquantized module outside the experts, the one spelling that all engines match.

    Some engines take a name to cover all below it, so a module that holds a quantized one is left out.
    """
    quantized = [*(f"{prefix}.experts" for prefix in manifest.layers), *manifest.linears]
    parents = {name[: dot.start()] for name in quantized for dot in re.finditer(r"\.", name)}
    names = {module for module in manifest.plain if not EXPERTS_MODULE.match(module)} - parents
    for ours, theirs in ENGINE_SPELLINGS.items():
        names |= {name.replace(ours, theirs) for name in names}
    return sorted(names.union(fused_modules(names)))


def fused_modules(modules: Iterable[str]) -> list[str]:
    """Return the names of the modules into which engines join some of `modules`."""
    parts = (name.rpartition(".") for name in modules)
    return [f"{parent}.{FUSED_NAMES[last]}" for parent, _, last in parts if last in FUSED_NAMES]


def ignored_names(manifest: OutputManifest) -> list[str]:
    """Return the names of all that stays unquantized: first the other modules, and then the experts."""
    refuse_modules_among_experts(manifest)
    return [*ignored_modules(manifest), *ignored_experts(manifest)]
