"""The check that a checkpoint's `quantization_config`, or its format's own JSON file, describes its tensors.

moeq's reader goes by the tensors wherever it can. An engine builds its model from the declaration alone, and then
loads whatever fits, mostly without an error. So each declaration is read here as the engines read it.
"""

from collections.abc import Callable, Iterator

from moeq.checkpoint.reader import CONFIG, Checkpoint
from moeq.formats.checkpoints import modelopt, modelslim
from moeq.formats.checkpoints.metadata import CheckpointMetadata
from moeq.formats.schemes import WHOLE
from moeq.verification.declaration import declared_schemes
from moeq.verification.declaration.declared_schemes import declarations_of
from moeq.verification.declaration.engine_lookup import (
    ANY_VALUE,
    EngineLookup,
    every_matrix,
    first_expert,
    first_expert_as_proj,
)
from moeq.verification.declaration.name_matching import NameList
from moeq.verification.declaration.pattern_check import RESTORE_ADVICE, PatternCheck, subject_phrase
from moeq.verification.declaration.stored_modules import stored_modules
from moeq.verification.declaration.target_check import target_problem


def declaration_problems(checkpoint: Checkpoint) -> list[str]:
    """Return a message for each way in which an engine would mistake what a checkpoint's tensors are."""
    problems = list(DECLARATION_CHECKS.get(checkpoint.format.name, _own_problems)(checkpoint))
    own_files = (CONFIG, *checkpoint.format.quant_config_files, *SHARED_FILES.get(checkpoint.format.name, ()))
    for name in checkpoint.documents:
        if name not in own_files:
            problems.append(f"{name} declares another format than config.json, and some engines prefer it. Remove it.")
    return problems


def _own_problems(checkpoint: Checkpoint) -> Iterator[str]:
    """Yield the messages of a format that checks its own declaration."""
    yield from checkpoint.format.declaration_problems(CheckpointMetadata(checkpoint.documents, checkpoint.tensors))


def _modelslim_problems(checkpoint: Checkpoint) -> Iterator[str]:
    """Yield a message for each kind of module that ModelSlim's description leaves out or gives the wrong type.

    vllm-ascend looks up the weight of every linear module, and raises on one that is not there.
    """
    description = checkpoint.documents[modelslim.QUANT_CONFIG_FILE]
    names: dict[str, list[str]] = {}
    for module in stored_modules(checkpoint, with_head=True):
        kind = modelslim.TYPES[module.scheme.with_group(WHOLE)] if module.scheme else "FLOAT"
        if module.scheme == modelslim.W4A8 and description.get("group_size") != 0:
            names.setdefault("stored with one scale per row, but `group_size` is not 0", []).append(module.name)
        matrices = every_matrix(module.layer) if module.layer else [module.name]
        for matrix in matrices:
            if (found := description.get(f"{matrix}.weight")) != kind:
                names.setdefault(f"stored as {kind}, but its type is {found!r}", []).append(matrix)
    place = f"{modelslim.QUANT_CONFIG_FILE}, as read by vllm-ascend"
    for fault, found in names.items():
        yield f"In {place}: {subject_phrase(found)} {fault}. {RESTORE_ADVICE}"


def _kernel_ready_problems(checkpoint: Checkpoint) -> Iterator[str]:
    """Yield a message if a kernel-ready config does not fit its target, or declares a module that is not quantized.

    Opening the checkpoint has already shown that all that is quantized is declared.
    """
    if problem := target_problem(checkpoint):
        yield problem
    stored = {layer.name for layer in checkpoint.layers} | set(checkpoint.linears)
    for declaration in declarations_of(checkpoint):
        names = [block for group in declaration.config.get("experts", []) for block in group["blocks"]]
        names += [module for group in declaration.config.get("linears", []) for module in group["modules"]]
        if unstored := [name for name in names if name not in stored]:
            fault = f"{subject_phrase(unstored)} declared quantized, but not stored so"
            yield f"In {declaration.where}: {fault}. {RESTORE_ADVICE}"


def _unquantized_problems(checkpoint: Checkpoint) -> Iterator[str]:
    """Yield a message for each `quantization_config` of an unquantized checkpoint, since transformers raises on it."""
    for declaration in declarations_of(checkpoint):
        yield f"In {declaration.where}: there is a `quantization_config`, but nothing is quantized. Remove it."


def _undeclared_problems(checkpoint: Checkpoint) -> Iterator[str]:
    """Yield the message for quantized experts that only their tensors explain."""
    yield f"The experts are quantized, but {CONFIG} has no `quant_method` that moeq knows. {RESTORE_ADVICE}"


VLLM_FP8 = EngineLookup("vLLM", (NameList.exact, NameList.mention_of_experts))
SGLANG_FP8 = EngineLookup("SGLang", (NameList.any_parts, NameList.mention_of_experts))
TRANSFORMERS = EngineLookup("transformers", (NameList.regex_or_ending,), fuses=False)
FP8_LOOKUPS = (VLLM_FP8, SGLANG_FP8, TRANSFORMERS)
FP8_KEYS = ("ignored_layers", "modules_to_not_convert")
QUARK_KEYS = {"export.kv_cache_group": ANY_VALUE, "layer_type_quant_config": ANY_VALUE}
REAL_CODES = {"export.weight_format": "real_quantized"}
QUARK_CHECK = PatternCheck(
    unquantized_keys=("exclude",),
    lookups=(
        EngineLookup("vLLM", (NameList.exact, NameList.regex, NameList.one_expert), needs=QUARK_KEYS),
        EngineLookup("ATOM", (NameList.glob, NameList.regex, NameList.one_expert)),
        EngineLookup("Quark", (NameList.glob,), every_matrix, fuses=False, needs=REAL_CODES),
    ),
    entry=declared_schemes.layer_quant_config,
    mismatch=declared_schemes.layer_quant_config_mismatch,
)

DECLARATION_CHECKS: dict[str, Callable[[Checkpoint], Iterator[str]]] = {
    "compressed-tensors": PatternCheck(
        unquantized_keys=("ignore",),
        lookups=(
            EngineLookup("vLLM", (NameList.exact, NameList.regex), first_expert),
            EngineLookup(
                "SGLang", (NameList.last_parts, NameList.regex), first_expert_as_proj, needs_every_module=True
            ),
            EngineLookup(
                "compressed-tensors",
                (NameList.exact, NameList.regex, NameList.linear_class),
                every_matrix,
                fuses=False,
                needs={"quantization_status": "compressed"},
            ),
        ),
        entry=declared_schemes.config_group,
        mismatch=declared_schemes.config_group_mismatch,
    ),
    "fp8": PatternCheck(FP8_KEYS, FP8_LOOKUPS, declared_schemes.fp8_mismatch, quantizes_head=False),
    "deepseek-v4": PatternCheck(FP8_KEYS, FP8_LOOKUPS, declared_schemes.deepseek_v4_mismatch, quantizes_head=False),
    "w4afp8": PatternCheck(FP8_KEYS, (VLLM_FP8,), declared_schemes.whole_config_mismatch, quantizes_head=False),
    "mxfp4": PatternCheck(
        unquantized_keys=("modules_to_not_convert",),
        lookups=(EngineLookup("vLLM", ()), TRANSFORMERS),
        entry=declared_schemes.only_experts,
        mismatch=declared_schemes.whole_config_mismatch,
    ),
    "modelopt": PatternCheck(
        unquantized_keys=("ignore", "exclude_modules"),
        lookups=(
            EngineLookup("vLLM", (NameList.glob, NameList.substring, NameList.mention_of_experts)),
            EngineLookup("SGLang", (NameList.glob, NameList.glob_of_part)),
            EngineLookup("TensorRT-LLM", (NameList.glob_of_ancestor, NameList.regex)),
        ),
        entry=declared_schemes.quantized_layer,
        mismatch=declared_schemes.quantized_layer_mismatch,
    ),
    "quark": QUARK_CHECK,
    "quark-gpt-oss": QUARK_CHECK,
    "modelslim": _modelslim_problems,
    "moeq": _kernel_ready_problems,
    "undeclared": _undeclared_problems,
    "plain": _unquantized_problems,
}
"""The check of each format's declaration, by the name that `--format` takes."""
SHARED_FILES = {"w4afp8": (modelopt.QUANT_CONFIG_FILE,)}
"""Another format's `quant_config_files` that a format may keep, by its name: TensorRT-LLM reads w4afp8 by it."""
