"""The names under which a config lists what stays unquantized."""

import re

from moeq.formats.checkpoints.output_manifest import OutputManifest

EXPERTS = re.compile(r".*\.experts(?=\.|$)")
FUSED = {"q_proj": "qkv_proj", "gate_proj": "gate_up_proj", "q_a_proj": "fused_qkv_a_proj"}
"""Engines join these modules with their siblings, and not every model of theirs looks up the parts."""
MAMBA, MIXER = ".mamba.", ".mixer."
"""vLLM and SGLang look up Granite's Mamba modules under the second name, and would take their weights for codes."""


def ignored_experts(manifest: OutputManifest) -> list[str]:
    """`<block>.experts` for layers left alone, and for the experts of prediction layers and towers."""
    names = {f"{block}.experts" for block, codec in manifest.layers.items() if not codec.scheme.quantized}
    return sorted(names | {match[0] for module in manifest.plain if (match := EXPERTS.match(module))})


def ignored_modules(manifest: OutputManifest) -> list[str]:
    """Full names, the one spelling that every engine matches.

    Some engines take a name to cover all below it, so a module that holds a quantized one is left out.
    """
    quantized = [*(f"{block}.experts" for block in manifest.layers), *manifest.linears]
    parents = {name[: dot.start()] for name in quantized for dot in re.finditer(r"\.", name)}
    names = {module for module in manifest.plain if not EXPERTS.match(module)} - parents
    names |= {name.replace(MAMBA, MIXER) for name in names}
    split = [name.rpartition(".") for name in names]
    return sorted(names | {f"{parent}.{FUSED[last]}" for parent, _, last in split if last in FUSED})


def ignored_names(manifest: OutputManifest) -> list[str]:
    return [*ignored_modules(manifest), *ignored_experts(manifest)]
