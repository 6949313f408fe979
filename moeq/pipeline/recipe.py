"""Recipes: the settings that decide the bytes of an output and the gates on its accuracy, from a file and flags."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import BeforeValidator, TypeAdapter, ValidationError

from moeq.checkpoint.location import expanded
from moeq.errors import MoeqError, look_up, suggestion
from moeq.families.roles import Role
from moeq.formats.elements import INT8
from moeq.formats.schemes import SCHEMES, Scheme
from moeq.json_types import Json
from moeq.modeling.text.calibration_set import CalibrationSet
from moeq.modeling.text.files import CALIBRATION_TEXT, InlineText
from moeq.modeling.text.sources import DEFAULT_TEXT
from moeq.pipeline.recipe_file import read_recipe_file
from moeq.pipeline.recipe_values import (
    KL,
    Bits,
    CacheChoice,
    Count,
    GroupSize,
    Method,
    Name,
    SchemeName,
    Share,
    Size,
    TargetName,
    Text,
    Texts,
    one_line,
)

FORMAT_VERSION = 1
UNSAVED_TEXT = "strings-from-python"
"""The name that a saved recipe gives a calibration text which was a list of strings. They are written nowhere."""
GATE_KEYS = ("max_kl", "max_kl_p99", "min_top1", "baseline")
"""The keys that `verify` reads from an output's recipe. They decide no bytes."""
NO_KV_CACHE = "none"
"""The value of `kv_cache` that drops a source's quantized KV cache. Without the key, the cache is carried over."""
FP8_KV_CACHE = "fp8"
"""The value of `kv_cache` that calibrates the scales of an FP8 cache, in place of any that the source has."""
LAYER_KEYS = ("scheme", "group_size")
MODULE_KEYS = (*LAYER_KEYS, "static_activations")
ROUTED = "routed"
"""The key under `modules` that is another way to give `scheme`."""
ROLES = tuple(role.value for role in Role if role != Role.OTHER)
"""The keys under `modules` that name a role. Any other is a pattern."""

_PACKAGE = Path(__file__).parents[1]
BUILT_IN = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"


def _layer_settings(rules: Any) -> dict[int, Json]:
    """Return each layer's settings, from rules such as `0-2: bf16` and `5, 9: {scheme: w4a16, group_size: 32}`."""
    if not isinstance(rules, Mapping):
        raise ValueError("not a mapping")
    layers = {}
    for ranges, rule in rules.items():
        settings = _validate(rule if isinstance(rule, Mapping) else {"scheme": rule}, LAYER_KEYS)
        if not settings:
            raise MoeqError(f"{str(ranges)[:40]!r} under `layers` has no scheme. Give one, or remove the line.")
        for layer in _layer_numbers(str(ranges)):
            if layer in layers:
                raise MoeqError(f"Layer {layer} is given twice under `layers`. Keep one.")
            layers[layer] = settings
    return layers


def _module_settings(rules: Any) -> dict[str, Json]:
    """Return each role's or pattern's settings, from rules such as `attention: fp8` and `o_proj: {scheme: w4a16}`."""
    if not isinstance(rules, Mapping):
        raise ValueError("not a mapping")
    modules = {}
    for typed, rule in rules.items():
        name = one_line(typed)
        name = name.lower() if name.lower() in (*ROLES, ROUTED) else name
        settings = _validate(rule if isinstance(rule, Mapping) else {"scheme": rule}, MODULE_KEYS)
        if "scheme" not in settings:
            raise MoeqError(f"{name[:40]!r} under `modules` has no scheme. Give one, or remove the line.")
        if name in modules:
            raise MoeqError(f"{name[:40]!r} is given twice under `modules`. Keep one.")
        modules[name] = settings
    return modules


def _rule(settings: Json) -> Json | str:
    """Return a layer's or a module's settings as a recipe file spells them: a scheme's name, if that is all."""
    return settings["scheme"] if settings.keys() == {"scheme"} else dict(settings)


def _layer_numbers(ranges: str) -> Iterator[int]:
    """Yield the layers that a text such as `0-2, 5` names."""
    for part in ranges.split(","):
        match = re.fullmatch(r" *(?P<first>\d{1,4}) *(- *(?P<last>\d{1,4}) *)?", part, re.ASCII)
        numbers = range(int(match["first"]), int(match["last"] or match["first"]) + 1) if match else None
        if not numbers:
            raise MoeqError(f"{ranges[:40]!r} under `layers` is not a layer, nor a range such as 0-2.")
        yield from numbers


def _layer_rules(layers: dict[int, Json]) -> Json:
    """Return layers' settings as the rules of a recipe file, with neighbours that are alike as one range."""
    runs: list[list[int]] = []
    for layer in sorted(layers):
        if layers.get(layer - 1) == layers[layer]:
            runs[-1].append(layer)
        else:
            runs.append([layer])
    rules = {}
    for run in runs:
        name = f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0])
        rules[name] = _rule(layers[run[0]])
    return rules


Layers = Annotated[dict[int, Json], BeforeValidator(_layer_settings)]
Modules = Annotated[dict[str, Json], BeforeValidator(_module_settings)]


@dataclass(frozen=True)
class Recipe:
    """The settings of a run: the keys of a recipe file and, but for `layers` and `modules`, the flags of quantize."""

    scheme: SchemeName | None = None
    group_size: GroupSize | None = None
    static_activations: bool = False
    shared_experts: bool = False
    method: Method | None = None
    calibration: Texts = ()
    calibration_tokens: Count | None = None
    smooth: bool | None = None
    """Whether channels are rescaled and sorted before rounding. None leaves that to the scheme."""
    bits: Bits | None = None
    target: TargetName | None = None
    engine: Name | None = None
    format: Name | None = None
    tp: Count = 1
    max_shard_size: Size = 5_000_000_000
    layers: Layers = field(default_factory=dict)
    """The `scheme` and `group_size` of each decoder layer that has its own, by its index."""
    kv_cache: CacheChoice | None = None
    dense: SchemeName | None = None
    modules: Modules = field(default_factory=dict)
    """The settings of each role or pattern of linear modules that has its own, in the file's order."""
    text_column: Text | None = None
    sequence_length: Count | None = None
    allocated_bits: Bits | None = None
    """The `bits` for which `layers` were chosen. Only a saved recipe has it, so that a rerun knows its own output."""
    max_kl: KL | None = None
    max_kl_p99: KL | None = None
    min_top1: Share | None = None
    baseline: Text | None = None
    """The folder or Hub id of a checkpoint that this one must not be worse than."""
    file: Path | None = field(default=None, compare=False)
    """The file that the settings were read from, which is no key."""

    @property
    def chosen_method(self) -> str:
        """The method that rounds the weights: the one given, or else GPTQ if there is a text."""
        if self.method is not None:
            return self.method
        return "gptq" if self.calibration else "nearest"

    @property
    def uses_hessians(self) -> bool:
        """Whether the method rounds weights by their inputs on a text, as scale search and GPTQ do and RTN does not."""
        return self.chosen_method != "nearest"

    def calibration_set(self) -> CalibrationSet:
        """Return the texts to calibrate on: those that the recipe gives, or else the built-in one."""
        texts = [CALIBRATION_TEXT if text == DEFAULT_TEXT else text for text in self.calibration or [DEFAULT_TEXT]]
        return CalibrationSet(texts, self.calibration_tokens, self.text_column, self.sequence_length)

    def without_gates(self) -> "Recipe":
        """Return the settings that decide the output's bytes."""
        return self.with_gates_of(Recipe())

    def with_gates_of(self, other: "Recipe") -> "Recipe":
        """Return these settings with the gates of another recipe."""
        return replace(self, **{key: getattr(other, key) for key in GATE_KEYS})

    def scheme_of(self, layer: int | None = None) -> Scheme:
        """Return the scheme of a decoder layer, or with no layer the default scheme."""
        if self.scheme is None:
            raise MoeqError(f"Give --scheme, or a --recipe that has one. Choose from: {', '.join(SCHEMES)}.")
        own = self.layers.get(layer, {}) if layer is not None else {}
        return self._variant(own.get("scheme", self.scheme), own, self.static_activations)

    def module_scheme(self, rule: str | None) -> Scheme:
        """Return the scheme that a key of `modules` gives, or with no key the one that `dense` gives.

        `static_activations` reaches only the experts' own scheme, and one with a single scale for all tokens.
        """
        own: Json = {"scheme": self.dense} if rule is None else self.modules[rule]
        activations = SCHEMES[own["scheme"]].activations
        may_be_static = own["scheme"] == self.scheme or (activations is not None and activations.per_tensor)
        static = own.get("static_activations", self.static_activations and may_be_static)
        return self._variant(own["scheme"], own, static)

    def _variant(self, name: str, own: Json, static: bool) -> Scheme:
        """Return a preset with the group size of a rule's `own` settings, or else the recipe's if it is its scheme."""
        scheme = SCHEMES[name]
        group_size = own.get("group_size", self.group_size if scheme.name == self.scheme else None)
        if group_size is not None and scheme.weights.block != (1, group_size):
            # Engines run int8 weights on int8 activations only with one scale per row.
            per_row_only = scheme.activations is not None and scheme.weights.element == INT8
            if per_row_only or not scheme.takes_group_size(group_size):
                raise MoeqError(
                    f"{scheme.name} fixes its own blocks. --group-size is for the int4 schemes, w8a16 and fp8-channel."
                )
            scheme = scheme.with_group(group_size)
        if static and scheme.activations is not None:
            return scheme.with_static_activations()
        return scheme

    def to_json(self) -> Json:
        """Return the settings that differ from the defaults, as a recipe file spells them."""
        defaults = Recipe()
        saved = {key: getattr(self, key) for key in KEYS if getattr(self, key) != getattr(defaults, key)}
        if self.calibration:
            names = [UNSAVED_TEXT if isinstance(text, InlineText) else text for text in self.calibration]
            saved["calibration"] = names[0] if len(names) == 1 else names
        if self.layers:
            saved["layers"] = _layer_rules(self.layers)
        if self.modules:
            saved["modules"] = {name: _rule(settings) for name, settings in self.modules.items()}
        return saved


KEYS = tuple(setting.name for setting in fields(Recipe) if setting.compare)
EXPECTED = {
    "group_size": "16, 32, 64, 128 or 256, or 0 for one scale per row",
    "static_activations": "true or false",
    "shared_experts": "true or false",
    "smooth": "true or false",
    "kv_cache": "fp8, which calibrates a KV cache's scales, or none, which drops the source's",
    "calibration": "a text's path or Hub address, `default`, or a list of those",
    "max_kl": "a number from 0 up",
    "max_kl_p99": "a number from 0 up",
    "min_top1": "a share from 0 to 1, such as 0.95",
    "baseline": "a checkpoint's folder or Hub id",
    "calibration_tokens": "a whole number from 1 up",
    "bits": "a number of bits per weight, up to 16",
    "allocated_bits": "a number of bits per weight, up to 16",
    "sequence_length": "a whole number from 1 up",
    "tp": "a whole number from 1 up",
    "max_shard_size": "a size from 1kB up, such as 5GB, 500MB or 4GiB",
    "layers": "layer numbers with a scheme for each, such as `0-2: bf16`",
    "modules": "roles or patterns with a scheme for each, such as `attention: fp8-channel`",
}
"""What each key takes, in the words of an error message. The other keys take a name."""

_VALIDATOR = TypeAdapter(Recipe)


def load_recipe(name: str | Path | Mapping[str, Any] | None = None, **flags: Any) -> Recipe:
    """Load a built-in recipe, a file or a dictionary, and override it with each flag that is not None."""
    settings = _settings_of({} if name is None else name)
    given = _with_paths_resolved(_validate(flags, KEYS), Path())
    if "scheme" in given and given["scheme"] != settings.get("scheme"):
        settings.pop("group_size", None)  # it belonged to the recipe's scheme
        settings.pop("allocated_bits", None)
    if "engine" in given or "target" in given:
        settings.pop("format", None)  # they choose one themselves
    elif "format" in given and "engine" not in settings:
        settings.pop("target", None)  # alone, it stood for format moeq
    recipe = Recipe(**(settings | given))
    if recipe.bits and not recipe.scheme:
        return replace(recipe, scheme="mxfp4")
    return recipe


def saved_recipe(saved: Json) -> Recipe:
    """Return the recipe in a record. Its paths stay as they are, whatever files the current folder holds."""
    names = saved.get("calibration") or []
    texts = tuple(map(str, names if isinstance(names, list) else [names]))
    return Recipe(**_validate(saved | {"calibration": None}, KEYS), calibration=texts)


def recipe_yaml(saved: Json) -> bytes:
    """Return the bytes of the recipe file for a result of `Recipe.to_json`."""
    text = yaml.safe_dump({"version": FORMAT_VERSION, **saved}, sort_keys=False, allow_unicode=True)
    return f"# Makes this checkpoint again: moeq quantize MODEL --recipe THIS_FILE\n{text}".encode()


def built_in_recipes() -> dict[str, Path]:
    """Return the file of each built-in recipe, by name."""
    return {path.stem: path for path in sorted(BUILT_IN.glob("*.yaml"))}


def _find_recipe(name: str | Path) -> Path:
    """Return the file that `--recipe` names: a path, or a built-in recipe."""
    path = expanded(name)
    if path.is_file() or path.suffix.lower() in (".yaml", ".yml", ".json") or len(path.parts) > 1:
        return path
    return look_up("recipe", str(name), built_in_recipes())


def _settings_of(recipe: Any) -> Json:
    """Return the validated settings of a dictionary, or of the recipe that a name or a path gives."""
    if isinstance(recipe, Mapping):
        return _parse(recipe, Path())
    if not isinstance(recipe, str | os.PathLike):
        raise MoeqError(f"A recipe is a built-in one's name, a file's path or a dictionary, not {recipe!r:.60}.")
    path = _find_recipe(os.fspath(recipe))
    document = read_recipe_file(path)
    try:
        settings = _parse(document, path.parent)
        if any(isinstance(text, InlineText) for text in settings.get("calibration", ())):
            raise MoeqError(f"calibration must be {EXPECTED['calibration']}. Put the text itself in a file.")
        return settings | {"file": path}
    except MoeqError as error:
        raise MoeqError(f"Recipe {path}: {error}") from None


def _parse(document: Mapping[Any, Any], folder: Path) -> Json:
    """Return the validated settings of a recipe whose paths start from `folder`."""
    settings = _with_plain_keys(document)
    if str(version := settings.pop("version", FORMAT_VERSION)) != str(FORMAT_VERSION):
        raise MoeqError(f"It has version {version!r:.40}, and this moeq reads {FORMAT_VERSION}. Upgrade moeq.")
    return _with_paths_resolved(_with_routed_as_scheme(_validate(settings, KEYS)), folder)


def _with_routed_as_scheme(settings: Json) -> Json:
    """Return the settings with the rule for the routed experts moved from `modules` to the top."""
    routed = settings.get("modules", {}).pop(ROUTED, {})
    for key, value in routed.items():
        if settings.get(key, value) != value:
            raise MoeqError(f"`{key}` and {ROUTED!r} under `modules` both speak of the routed experts. Keep one.")
    return settings | routed


def _validate(typed: Mapping[Any, Any], keys: tuple[str, ...]) -> Json:
    """Return the settings that have a value, parsed to the types of `Recipe`'s fields."""
    settings = _with_plain_keys(typed)
    for key in settings:
        if key not in keys:
            raise MoeqError(f"Unknown key {key[:40]!r}. {suggestion(key, keys)}")
    given = {key: value for key, value in settings.items() if value is not None}
    try:
        recipe = _VALIDATOR.validate_python(given)
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
        raise MoeqError(f"{key} is {str(given[key])[:40]!r}, but must be {EXPECTED.get(key, 'a name')}.") from None
    return {key: getattr(recipe, key) for key in given}


def _with_plain_keys(settings: Mapping[Any, Any]) -> Json:
    """Return the settings with their keys in lower case, and with `_` for `-`."""
    plain = {}
    for typed, value in settings.items():
        key = str(typed).lower().replace("-", "_")
        if key in plain:
            raise MoeqError(f"{key[:40]!r} is given twice. Keep one.")
        plain[key] = value
    return plain


def _with_paths_resolved(settings: Json, folder: Path) -> Json:
    """Return the settings with absolute paths for local texts and a local baseline, so that they work from anywhere."""

    def resolved(name: str) -> str:
        path = folder / expanded(name)
        return str(path.resolve()) if path.exists() else name

    changes: Json = {}
    if texts := settings.get("calibration"):
        paths = (text if isinstance(text, InlineText) or text == DEFAULT_TEXT else resolved(text) for text in texts)
        changes["calibration"] = tuple(dict.fromkeys(paths))
    if baseline := settings.get("baseline"):
        changes["baseline"] = resolved(baseline)
    return settings | changes
