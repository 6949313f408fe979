"""Where each format declares a module's scheme, and how that can differ from the module's tensors.

Each format has two functions. One finds the config's entry for a module. The other, `*_mismatch`, returns a phrase such
as "declared as fp8-block, but stored as mxfp4", or None if the entry is right.
"""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

from moeq.checkpoint.reader import CONFIG, Checkpoint
from moeq.formats.checkpoints import modelopt
from moeq.formats.checkpoints.fp8_blocks import is_blocked
from moeq.formats.checkpoints.metadata import CheckpointMetadata
from moeq.formats.elements import E8M0
from moeq.formats.schemes import MXFP4, Scheme
from moeq.json_types import Json
from moeq.verification.declaration.name_matching import REGEX_PREFIX, ancestors
from moeq.verification.declaration.stored_modules import StoredModule


@dataclass(frozen=True)
class Declaration:
    """One quantization config of a checkpoint, in config.json or in a file of its own."""

    where: str
    """The file that holds the config, as messages name it."""
    config: Json
    checkpoint: Checkpoint

    def scheme_mismatch(self, config: Json, module: StoredModule) -> str | None:
        """Return how the one scheme that `config` gives to all modules differs from a module's, if it does."""
        if module.is_widened:
            return None  # it could be read only as the config describes it
        stored = CheckpointMetadata({CONFIG: {"quantization_config": config}}, self.checkpoint.tensors)
        scheme = self.checkpoint.format.parse_config(stored, module.matrix)
        if scheme == module.scheme:
            return None
        return f"declared as {scheme}, but stored as {module.scheme}"


def declarations_of(checkpoint: Checkpoint) -> list[Declaration]:
    """Return every quantization config of a checkpoint. Engines differ in which they prefer, so all must be right."""
    places = {
        CONFIG: checkpoint.config.get("quantization_config"),
        f"{CONFIG}'s text_config": (checkpoint.config.get("text_config") or {}).get("quantization_config"),
    }
    for name in checkpoint.format.quant_config_files:
        document = checkpoint.documents.get(name, {})
        places[name] = document.get("quantization", document)
    return [Declaration(where, config, checkpoint) for where, config in places.items() if config]


def the_one_scheme(config: Json, name: str) -> Json | None:
    """Return the config itself as a module's entry, for a format that has one scheme for all modules."""
    return config


def config_group(config: Json, name: str) -> Json | None:
    """Return the compressed-tensors group whose target first matches a module's name, or else its class."""
    groups = {target: group for group in config["config_groups"].values() for target in group["targets"]}
    for target, group in groups.items():
        if _is_target(target, name):
            return group
    classes = ("RoutedExperts", "FusedMoE", "Linear") if ".experts." in name else ("Linear",)
    return next((groups[target] for target in classes if target in groups), None)


def _is_target(target: str, name: str) -> bool:
    if target.startswith(REGEX_PREFIX):
        return re.match(target.removeprefix(REGEX_PREFIX), name) is not None
    return target == name


def _packings(checkpoint: Checkpoint, matrix: str, scheme: Scheme) -> list[str]:
    """Return the values of compressed-tensors' `format` under which a matrix's codes are unpacked rightly."""
    spec = scheme.weights
    if f"{matrix}.weight_packed" in checkpoint.tensors:
        if spec.element.is_integer:
            return ["pack-quantized"]
        return ["nvfp4-pack-quantized" if spec.has_global_scale else "mxfp4-pack-quantized"]
    if spec.scale == E8M0 and not is_blocked(scheme):
        return ["mxfp8-quantized"]
    return ["int-quantized" if spec.element.is_integer else "float-quantized", "naive-quantized"]


def config_group_mismatch(declaration: Declaration, group: Json, module: StoredModule) -> str | None:
    """Return how a compressed-tensors group, or its `format`, fails to describe a module, if it does."""
    assert module.scheme is not None
    config = declaration.config
    packings = _packings(declaration.checkpoint, module.matrix, module.scheme)
    overall = config.get("format")
    of_groups = [one.get("format") or overall for one in config["config_groups"].values()]
    packing = group.get("format") or overall
    if packing not in packings:
        return f"packed as {packings[0]}, but its `format` is {packing!r}"
    if overall not in (*of_groups, "mixed-precision"):
        return f"packed as {packings[0]}, but the overall `format` is {overall!r}"
    if group["weights"].get("dynamic"):
        return "stored with its scales, but they are declared `dynamic`"
    return declaration.scheme_mismatch(config | {"config_groups": {"only": group}}, module)


def fp8_mismatch(declaration: Declaration, config: Json, module: StoredModule) -> str | None:
    """Return how a config with `quant_method: fp8` fails to describe a module, if it does."""
    assert module.scheme is not None
    scheme, block = module.scheme, config.get("weight_block_size")
    if scheme.weights == MXFP4:
        return None  # its blocks are MXFP4's, and the config's are those of the other modules
    if module.layer and config.get("store_dtype") == "mxfp4":
        return f"stored as {scheme}, but `store_dtype` is 'mxfp4'"
    stored_block = list(scheme.weights.block) if is_blocked(scheme) else None
    if block != stored_block:
        return f"stored as {scheme}, but `weight_block_size` is {block!r}"
    activations = config.get("activation_scheme")
    if not module.is_widened and activations != ("static" if scheme.static else "dynamic"):
        return f"stored as {scheme}, but `activation_scheme` is {activations!r}"
    return None


def deepseek_v4_mismatch(declaration: Declaration, config: Json, module: StoredModule) -> str | None:
    """Return how DeepSeek-V4's `expert_dtype`, or its fp8 config, fails to describe a module, if it does."""
    assert module.scheme is not None
    dtype = declaration.checkpoint.config.get("expert_dtype", "fp4")
    if module.layer and dtype != f"fp{module.scheme.weights.element.bits}":
        return f"stored as {module.scheme}, but `expert_dtype` is {dtype!r}"
    return fp8_mismatch(declaration, config, module)


def only_experts(config: Json, name: str) -> Json | None:
    """Return the config itself as the entry of a layer's experts, and None for any other module."""
    return config if name.endswith(".experts") else None


def whole_config_mismatch(declaration: Declaration, config: Json, module: StoredModule) -> str | None:
    """Return how a config with one scheme for all modules fails to describe a module, if it does."""
    return declaration.scheme_mismatch(config, module)


def quantized_layer(config: Json, name: str) -> Json | None:
    """Return ModelOpt's entry for a module, which is the whole config unless that is of mixed precision.

    A mixed one may name the module itself, one that holds it, or one inside it.
    """
    if str(config["quant_algo"]).upper() != modelopt.MIXED:
        return config
    entries = config["quantized_layers"]
    keys = [key for key in ancestors(name) if key in entries]
    keys += [key for key in entries if key.startswith(f"{name}.")]
    return entries[keys[0]] if keys else None


def quantized_layer_mismatch(declaration: Declaration, entry: Json, module: StoredModule) -> str | None:
    """Return how ModelOpt's `quant_algo` or `group_size` fails to describe a module, if it does."""
    assert module.scheme is not None
    rows, columns = module.scheme.weights.block
    group = entry.get("group_size")
    if rows == 1 and columns and group is not None and int(group) != columns:
        return f"stored in groups of {columns}, but `group_size` is {group!r}"
    inline = declaration.checkpoint.config.get("quantization_config") or {}  # only this has `scale_fmt`
    return declaration.scheme_mismatch(inline | entry, module)


def layer_quant_config(config: Json, name: str) -> Json | None:
    """Return Quark's first layer config that matches a module or names one inside it, or else the global one."""
    entries = (config.get("layer_quant_config") or {}).items()
    matching = (entry for glob, entry in entries if fnmatchcase(name, glob) or ("*" not in glob and name in glob))
    entry = next(matching, config["global_quant_config"])
    return entry if entry.get("weight") else None


def layer_quant_config_mismatch(declaration: Declaration, entry: Json, module: StoredModule) -> str | None:
    """Return how one of Quark's layer configs fails to describe a module, if it does."""
    config = declaration.config | {"global_quant_config": entry, "layer_quant_config": {}}
    return declaration.scheme_mismatch(config, module)
