"""Where each format declares a module's scheme, and how that can fail to describe the module's tensors."""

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
from moeq.verification.declaration.engine_lookup import Module
from moeq.verification.declaration.name_matching import REGEX, ancestors


@dataclass(frozen=True)
class Declaration:
    """One place that says how the checkpoint is quantized."""

    where: str
    config: Json
    checkpoint: Checkpoint

    def scheme_misfit(self, config: Json, module: Module) -> str | None:
        """How the scheme that `config` gives to all modules differs from that of `module`, if it does."""
        stored = CheckpointMetadata({CONFIG: {"quantization_config": config}}, self.checkpoint.tensors)
        scheme = self.checkpoint.format.parse_config(stored, module.matrix)
        return None if scheme == module.scheme else f"declared as {scheme}, but stored as {module.scheme}"


def declarations_of(checkpoint: Checkpoint) -> list[Declaration]:
    """Every place that declares anything. Engines differ in which they prefer, so all must be right."""
    places = {
        CONFIG: checkpoint.config.get("quantization_config"),
        f"{CONFIG}'s text_config": (checkpoint.config.get("text_config") or {}).get("quantization_config"),
    }
    for name in checkpoint.format.side_files:
        document = checkpoint.documents.get(name, {})
        places[name] = document.get("quantization", document)
    return [Declaration(where, config, checkpoint) for where, config in places.items() if config]


def the_one_scheme(config: Json, name: str) -> Json | None:
    """The config itself, for a format that has one scheme for all."""
    return config


def config_group(config: Json, name: str) -> Json | None:
    """compressed-tensors' group whose target first matches the name, or else one that targets the module's class."""
    groups = {target: group for group in config["config_groups"].values() for target in group["targets"]}
    for target, group in groups.items():
        if re.match(target.removeprefix(REGEX), name) if target.startswith(REGEX) else target == name:
            return group
    classes = ("RoutedExperts", "FusedMoE", "Linear") if ".experts." in name else ("Linear",)
    return next((groups[target] for target in classes if target in groups), None)


def _packings(checkpoint: Checkpoint, matrix: str, scheme: Scheme) -> list[str]:
    """The values of `format` under which the codes of `matrix` are unpacked rightly."""
    spec = scheme.weights
    if f"{matrix}.weight_packed" in checkpoint.tensors:
        if spec.element.is_integer:
            return ["pack-quantized"]
        return ["nvfp4-pack-quantized" if spec.has_global_scale else "mxfp4-pack-quantized"]
    if spec.scale == E8M0 and not is_blocked(scheme):
        return ["mxfp8-quantized"]
    return ["int-quantized" if spec.element.is_integer else "float-quantized", "naive-quantized"]


def config_group_misfit(declaration: Declaration, group: Json, module: Module) -> str | None:
    """How a group of compressed-tensors, or its `format`, fails to describe `module`."""
    assert module.scheme is not None
    config, packings = declaration.config, _packings(declaration.checkpoint, module.matrix, module.scheme)
    overall = config.get("format")
    of_groups = [one.get("format") or overall for one in config["config_groups"].values()]
    if (packing := group.get("format") or overall) not in packings:
        return f"packed as {packings[0]}, but its `format` is {packing!r}"
    if overall not in (*of_groups, "mixed-precision"):
        return f"packed as {packings[0]}, but the overall `format` is {overall!r}"
    if group["weights"].get("dynamic"):
        return "stored with its scales, but they are declared `dynamic`"
    return declaration.scheme_misfit(config | {"config_groups": {"only": group}}, module)


def fp8_misfit(declaration: Declaration, config: Json, module: Module) -> str | None:
    """How the keys of `quant_method: fp8` fail to describe `module`."""
    assert module.scheme is not None
    scheme, block = module.scheme, config.get("weight_block_size")
    if scheme.weights == MXFP4:
        return None  # its blocks are MXFP4's, and the config's are those of the other modules
    if module.layer and config.get("store_dtype") == "mxfp4":
        return f"stored as {scheme}, but `store_dtype` is 'mxfp4'"
    if block != (list(scheme.weights.block) if is_blocked(scheme) else None):
        return f"stored as {scheme}, but `weight_block_size` is {block!r}"
    if (activations := config.get("activation_scheme")) != ("static" if scheme.static else "dynamic"):
        return f"stored as {scheme}, but `activation_scheme` is {activations!r}"
    return None


def deepseek_v4_misfit(declaration: Declaration, config: Json, module: Module) -> str | None:
    """How those keys, or the model's `expert_dtype`, fail to describe `module`."""
    assert module.scheme is not None
    dtype = declaration.checkpoint.config.get("expert_dtype", "fp4")
    if module.layer and dtype != f"fp{module.scheme.weights.element.bits}":
        return f"stored as {module.scheme}, but `expert_dtype` is {dtype!r}"
    return fp8_misfit(declaration, config, module)


def only_experts(config: Json, name: str) -> Json | None:
    """The config itself for experts, and nothing for other modules."""
    return config if name.endswith(".experts") else None


def whole_config_misfit(declaration: Declaration, config: Json, module: Module) -> str | None:
    """How the scheme of the whole config fails to describe `module`."""
    return declaration.scheme_misfit(config, module)


def quantized_layer(config: Json, name: str) -> Json | None:
    """ModelOpt's config, or in a mixed one the entry for the module, for one that holds it, or for one inside it."""
    if str(config["quant_algo"]).upper() != modelopt.MIXED:
        return config
    entries = config["quantized_layers"]
    keys = [key for key in ancestors(name) if key in entries] or [key for key in entries if key.startswith(f"{name}.")]
    return entries[keys[0]] if keys else None


def quantized_layer_misfit(declaration: Declaration, entry: Json, module: Module) -> str | None:
    """How ModelOpt's `quant_algo` and `group_size` fail to describe `module`."""
    assert module.scheme is not None
    (rows, columns), group = module.scheme.weights.block, entry.get("group_size")
    if rows == 1 and columns and group is not None and int(group) != columns:
        return f"stored in groups of {columns}, but `group_size` is {group!r}"
    inline = declaration.checkpoint.config.get("quantization_config") or {}  # only this has `scale_fmt`
    return declaration.scheme_misfit(inline | entry, module)


def layer_quant_config(config: Json, name: str) -> Json | None:
    """Quark's first layer config that matches the module or names one inside it, or else the global one."""
    entries = (config.get("layer_quant_config") or {}).items()
    matching = (entry for glob, entry in entries if fnmatchcase(name, glob) or ("*" not in glob and name in glob))
    entry = next(matching, config["global_quant_config"])
    return entry if entry.get("weight") else None


def layer_quant_config_misfit(declaration: Declaration, entry: Json, module: Module) -> str | None:
    """How one of Quark's layer configs fails to describe `module`."""
    config = declaration.config | {"global_quant_config": entry, "layer_quant_config": {}}
    return declaration.scheme_misfit(config, module)
