"""The check that a checkpoint's `quantization_config`, or its format's side file, describes its tensors.

moeq's reader goes by the tensors wherever it can. An engine builds its model from the declaration alone, and then
loads whatever fits, mostly without an error. So each declaration is read here as the engines read it.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from moeq.checkpoint.reader import CONFIG, Checkpoint
from moeq.checkpoint.record import RECORD
from moeq.errors import MoeqError
from moeq.formats.checkpoints import modelopt, modelslim
from moeq.formats.schemes import WHOLE
from moeq.json_types import Json
from moeq.verification.declaration import declared_schemes
from moeq.verification.declaration.declared_schemes import Declaration, declarations_of
from moeq.verification.declaration.engine_lookup import (
    ANY_VALUE,
    Loader,
    Module,
    every_matrix,
    first_expert,
    first_expert_as_proj,
    modules_of,
)
from moeq.verification.declaration.name_matching import NameList

WAY_OUT = "Restore the file that came with these weights."


def declaration_problems(checkpoint: Checkpoint) -> list[str]:
    """A message for each way in which an engine would take the tensors for something that they are not."""
    problems = list(CHECKS[checkpoint.format.name](checkpoint))
    own_files = (CONFIG, *checkpoint.format.side_files, *SHARED_FILES.get(checkpoint.format.name, ()))
    for name in checkpoint.documents:
        if name not in own_files:
            problems.append(f"{name} declares another format than config.json, and some engines prefer it. Remove it.")
    return problems


@dataclass(frozen=True)
class ByPatterns:
    """The check of a format that gives modules their schemes by patterns, less a list of unquantized ones."""

    unquantized_keys: tuple[str, ...]
    """The first that is filled holds the list."""
    loaders: tuple[Loader, ...]
    misfit: Callable[[Declaration, Json, Module], str | None]
    """How an entry fails to describe a quantized module, if it does."""
    entry: Callable[[Json, str], Json | None] = declared_schemes.the_one_scheme
    """The part of the config that gives the scheme of the module with a name, if any does."""
    quantizes_head: bool = True

    def __call__(self, checkpoint: Checkpoint) -> Iterator[str]:
        """moeq's own output must be right for every engine. Another tool's may have been written for just one."""
        modules, ours = modules_of(checkpoint, self.quantizes_head), (checkpoint.folder / RECORD).exists()
        for declaration in declarations_of(checkpoint):
            faults = {loader.engine: self._faults(declaration, loader, modules) for loader in self.loaders}
            if not ours and not all(faults.values()):
                continue
            for fault in dict.fromkeys(fault for found in faults.values() for fault in found):
                engines = ", ".join(engine for engine, found in faults.items() if fault in found)
                yield f"In {declaration.where}, as read by {engines}: {fault}. {WAY_OUT}"

    def _faults(self, declaration: Declaration, loader: Loader, modules: list[Module]) -> list[str]:
        config = declaration.config
        names: dict[str, list[str]] = {}
        key = next((key for key in self.unquantized_keys if config.get(key)), self.unquantized_keys[-1])
        try:
            listed = NameList(config.get(key) or [])
            for module in modules:
                if fault := self._module_fault(declaration, loader, key, listed, module):
                    names.setdefault(fault, []).append(module.name)
            return [*loader.unmet_needs(config), *(f"{_some(found)} {fault}" for fault, found in names.items())]
        except (re.error, MoeqError, KeyError, TypeError, ValueError, AttributeError) as error:  # configs are free-form
            return [f"`{key}` or a scheme cannot be read ({type(error).__name__}: {error})"]

    def _module_fault(
        self, declaration: Declaration, loader: Loader, key: str, listed: NameList, module: Module
    ) -> str | None:
        judged: list[Json] = []
        for name in loader.names(module):
            if loader.excludes(listed, module, name):
                if module.scheme:
                    return f"stored as {module.scheme}, but `{key}` leaves it unquantized"
                continue
            entry = self.entry(declaration.config, name)
            if entry is None:
                if module.scheme:
                    return f"stored as {module.scheme}, but nothing gives it a scheme"
                if loader.needs_every_module:
                    return f"given no scheme, and missing from `{key}`"
            elif module.scheme is None:
                return f"stored unquantized, but given a scheme and missing from `{key}`"
            elif entry not in judged:
                judged.append(entry)
                if misfit := self.misfit(declaration, entry, module):
                    return misfit
        return None


def _some(names: list[str]) -> str:
    """The subject of a sentence about each of `names`."""
    return f"{names[0]} (like {len(names) - 1:,} more) is" if len(names) > 1 else f"{names[0]} is"


def _modelslim_problems(checkpoint: Checkpoint) -> Iterator[str]:
    """vllm-ascend looks up the weight of every linear module, and raises on one that is not there."""
    description = checkpoint.documents[modelslim.SIDE_FILE]
    names: dict[str, list[str]] = {}
    for module in modules_of(checkpoint, with_head=True):
        kind = modelslim.TYPES[module.scheme.with_group(WHOLE)] if module.scheme else "FLOAT"
        if module.scheme == modelslim.W4A8 and description.get("group_size") != 0:
            names.setdefault("stored with one scale per row, but `group_size` is not 0", []).append(module.name)
        for matrix in every_matrix(module.layer) if module.layer else [module.name]:
            if (found := description.get(f"{matrix}.weight")) != kind:
                names.setdefault(f"stored as {kind}, but its type is {found!r}", []).append(matrix)
    for fault, found in names.items():
        yield f"In {modelslim.SIDE_FILE}, as read by vllm-ascend: {_some(found)} {fault}. {WAY_OUT}"


def _kernel_ready_problems(checkpoint: Checkpoint) -> Iterator[str]:
    """Opening the checkpoint has shown that all that is quantized is declared. Nothing else may be."""
    stored = {layer.name for layer in checkpoint.layers} | set(checkpoint.linears)
    for declaration in declarations_of(checkpoint):
        names = [block for group in declaration.config.get("experts", []) for block in group["blocks"]]
        names += [module for group in declaration.config.get("linears", []) for module in group["modules"]]
        if unstored := [name for name in names if name not in stored]:
            yield f"In {declaration.where}: {_some(unstored)} declared quantized, but not stored so. {WAY_OUT}"


def _unquantized_problems(checkpoint: Checkpoint) -> Iterator[str]:
    """transformers raises on a `quantization_config` with no `quant_method`."""
    for declaration in declarations_of(checkpoint):
        yield f"In {declaration.where}: there is a `quantization_config`, but nothing is quantized. Remove it."


VLLM_FP8 = Loader("vLLM", (NameList.exact, NameList.mention_of_experts))
SGLANG_FP8 = Loader("SGLang", (NameList.any_parts, NameList.mention_of_experts))
TRANSFORMERS = Loader("transformers", (NameList.regex_or_ending,), fuses=False)
FP8_LOADERS = (VLLM_FP8, SGLANG_FP8, TRANSFORMERS)
FP8_KEYS = ("ignored_layers", "modules_to_not_convert")
QUARK_KEYS = {"export.kv_cache_group": ANY_VALUE, "layer_type_quant_config": ANY_VALUE}
REAL_CODES = {"export.weight_format": "real_quantized"}

CHECKS: dict[str, Callable[[Checkpoint], Iterator[str]]] = {
    "compressed-tensors": ByPatterns(
        ("ignore",),
        (
            Loader("vLLM", (NameList.exact, NameList.regex), first_expert),
            Loader("SGLang", (NameList.last_parts, NameList.regex), first_expert_as_proj, needs_every_module=True),
            Loader(
                "compressed-tensors",
                (NameList.exact, NameList.regex, NameList.linear_class),
                every_matrix,
                fuses=False,
                needs={"quantization_status": "compressed"},
            ),
        ),
        declared_schemes.config_group_misfit,
        declared_schemes.config_group,
    ),
    "fp8": ByPatterns(FP8_KEYS, FP8_LOADERS, declared_schemes.fp8_misfit, quantizes_head=False),
    "deepseek-v4": ByPatterns(FP8_KEYS, FP8_LOADERS, declared_schemes.deepseek_v4_misfit, quantizes_head=False),
    "w4afp8": ByPatterns(FP8_KEYS, (VLLM_FP8,), declared_schemes.whole_config_misfit, quantizes_head=False),
    "mxfp4": ByPatterns(
        ("modules_to_not_convert",),
        (Loader("vLLM", ()), TRANSFORMERS),
        declared_schemes.whole_config_misfit,
        declared_schemes.only_experts,
    ),
    "modelopt": ByPatterns(
        ("ignore", "exclude_modules"),
        (
            Loader("vLLM", (NameList.glob, NameList.substring, NameList.mention_of_experts)),
            Loader("SGLang", (NameList.glob, NameList.glob_of_part)),
            Loader("TensorRT-LLM", (NameList.glob_of_ancestor, NameList.regex)),
        ),
        declared_schemes.quantized_layer_misfit,
        declared_schemes.quantized_layer,
    ),
    "quark": ByPatterns(
        ("exclude",),
        (
            Loader("vLLM", (NameList.exact, NameList.regex, NameList.one_expert), needs=QUARK_KEYS),
            Loader("ATOM", (NameList.glob, NameList.regex, NameList.one_expert)),
            Loader("Quark", (NameList.glob,), every_matrix, fuses=False, needs=REAL_CODES),
        ),
        declared_schemes.layer_quant_config_misfit,
        declared_schemes.layer_quant_config,
    ),
    "modelslim": _modelslim_problems,
    "moeq": _kernel_ready_problems,
    "plain": _unquantized_problems,
}
"""The check of each format's declaration, by the name that `--format` takes."""
SHARED_FILES = {"w4afp8": (modelopt.SIDE_FILE,)}
"""Another format's side file that describes the same tensors: TensorRT-LLM reads w4afp8 by it."""
