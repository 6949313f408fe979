"""Recipes: every setting that decides the bytes of an output, from a YAML file and from flags."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from moeq.checkpoint.documents import Json, read_bytes
from moeq.checkpoint.location import expanded
from moeq.errors import MoeqError, look_up, suggestion
from moeq.formats.schemes import SCHEMES, WHOLE, Scheme, scheme_named

FORMAT_VERSION = 1
LARGEST_RECIPE = 100_000
LARGEST_LAYER = 9999
DEFAULT_TEXT = "default"
METHODS = {name: name for name in ("nearest", "search", "gptq")}
UNITS = {"": 1, **{prefix + i: (1024 if i else 1000) ** (n + 1) for n, prefix in enumerate("kmgt") for i in ("", "i")}}

_PACKAGE = Path(__file__).parents[1]
BUILT_IN = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"


@dataclass(frozen=True)
class Recipe:
    """The fields are the keys of a recipe file and, but for `layers`, the flags of `moeq quantize`."""

    scheme: str | None = None
    group_size: int | None = None
    static_activations: bool = False
    shared_experts: bool = False
    method: str | None = None
    calibration: str | None = None
    calibration_tokens: int | None = None
    bits: float | None = None
    target: str | None = None
    engine: str | None = None
    format: str | None = None
    tp: int = 1
    max_shard_size: int = 5_000_000_000
    layers: dict[int, Json] = field(default_factory=dict)
    """For some decoder layers, their own `scheme` and `group_size`."""

    @property
    def chosen_method(self) -> str:
        return self.method or ("gptq" if self.calibration else "nearest")

    def scheme_of(self, layer: int | None = None) -> Scheme:
        """Of a decoder layer, or else the default."""
        if self.scheme is None:
            raise MoeqError(f"Give --scheme, or a --recipe that has one. Choose from: {', '.join(SCHEMES)}.")
        own = self.layers.get(layer, {}) if layer is not None else {}
        scheme = SCHEMES[own.get("scheme", self.scheme)]
        group_size = own.get("group_size", self.group_size if scheme.name == self.scheme else None)
        if group_size is not None and scheme.weights.block != (1, group_size):
            if not scheme.weights.element.is_integer or (scheme.weights.element.bits > 4 and scheme.activations):
                raise MoeqError(f"{scheme.name} fixes its own blocks. --group-size is for the int4 schemes and w8a16.")
            scheme = scheme.with_group(group_size)
        if self.static_activations and scheme.activations is not None:
            return scheme.with_static_activations()
        return scheme

    def to_json(self) -> Json:
        """Only what differs from the defaults, with runs of alike layers as ranges."""
        defaults = asdict(Recipe())
        saved = {key: value for key, value in asdict(self).items() if value != defaults[key]}
        runs: list[list[int]] = []
        for layer in sorted(self.layers):
            if runs and runs[-1][-1] == layer - 1 and self.layers[layer - 1] == self.layers[layer]:
                runs[-1].append(layer)
            else:
                runs.append([layer])
        if runs:
            names = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
            rules = [self.layers[run[0]] for run in runs]
            short = [rule["scheme"] if rule.keys() == {"scheme"} else dict(rule) for rule in rules]
            saved["layers"] = dict(zip(names, short, strict=True))
        return saved


def recipe_yaml(saved: Json) -> bytes:
    text = yaml.safe_dump({"version": FORMAT_VERSION, **saved}, sort_keys=False, allow_unicode=True)
    return f"# Makes this checkpoint again: moeq quantize MODEL --recipe THIS_FILE\n{text}".encode()


def _text(value: Any) -> str:
    if not isinstance(value, str | Path) or not str(value).strip() or not str(value).isprintable():
        raise ValueError("a name")
    return str(value).strip()


def _name(value: Any) -> str:
    return _text(value).lower().replace("_", "-")


def _count(value: Any) -> int:
    if not re.fullmatch(r"0*[1-9]\d{0,8}", str(value).strip(), re.ASCII):
        raise ValueError("a whole number from 1 up")
    return int(value)


def _flag(value: Any) -> bool:
    answers = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
    if str(value).lower() not in answers:
        raise ValueError("true or false")
    return answers[str(value).lower()]


def _bits(value: Any) -> float:
    if not re.fullmatch(r"\d{1,2}(\.\d+)?", str(value).strip(), re.ASCII) or not 0 < float(value) <= 16:
        raise ValueError("a number of bits per weight, up to 16")
    return float(value)


def _group_size(value: Any) -> int:
    if str(value).strip().lower() in ("0", "-1", "row", "channel"):
        return WHOLE
    if str(value).strip() not in ("16", "32", "64", "128", "256"):
        raise ValueError("16, 32, 64, 128 or 256, or 0 for one scale per row")
    return int(value)


def _size(value: Any) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d{1,9})?) *([kmgt]i?)?b?", str(value).strip().lower(), re.ASCII)
    if not match or (size := math.floor(float(match[1]) * UNITS[match[2] or ""])) < 1000:
        raise ValueError("a size from 1kB up, such as 5GB, 500MB or 4GiB")
    return size


def _layers(value: Any) -> dict[int, Json]:
    if not isinstance(value, Mapping):
        raise ValueError("layer numbers with a scheme for each, such as `0-2: bf16`")
    layers = {}
    for numbers, rule in value.items():
        settings = _parse(rule if isinstance(rule, Mapping) else {"scheme": rule}, ("scheme", "group_size"))
        if not settings:
            raise MoeqError(f"{str(numbers)[:40]!r} under `layers` has no scheme. Give one, or remove the line.")
        for run in str(numbers).split(","):
            match = re.fullmatch(r" *(\d{1,4}) *(?:- *(\d{1,4}) *)?", run, re.ASCII)
            if not match or int(match[1]) > int(match[2] or LARGEST_LAYER):
                raise MoeqError(f"{str(numbers)[:40]!r} under `layers` is not a layer, nor a range such as 0-2.")
            for layer in range(int(match[1]), int(match[2] or match[1]) + 1):
                if layer in layers:
                    raise MoeqError(f"Layer {layer} is given twice under `layers`. Keep one.")
                layers[layer] = settings
    return layers


PARSERS: dict[str, Callable[[Any], Any]] = {
    "scheme": lambda value: scheme_named(_text(value)).name,
    "group_size": _group_size,
    "static_activations": _flag,
    "shared_experts": _flag,
    "method": lambda value: look_up("method", _text(value), METHODS, {"rtn": "nearest"}),
    "calibration": _text,
    "calibration_tokens": _count,
    "bits": _bits,
    "target": _name,
    "engine": _name,
    "format": _name,
    "tp": _count,
    "max_shard_size": _size,
    "layers": _layers,
}


def _parse(settings: Mapping[Any, Any], keys: tuple[str, ...] = tuple(PARSERS)) -> Json:
    parsed = {}
    for typed, value in settings.items():
        key = str(typed).strip().lower().replace("-", "_")
        if key not in keys:
            raise MoeqError(f"Unknown key {str(typed)[:40]!r}. {suggestion(key, keys)}")
        try:
            if value is not None:
                parsed[key] = PARSERS[key](value)
        except ValueError as wanted:
            raise MoeqError(f"{key} is {str(value)[:40]!r}, but must be {wanted}.") from None
    return parsed


class _StrictLoader(yaml.BaseLoader):
    """Every value stays text, so YAML guesses no types. Aliases, which can multiply without bound, are refused."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise yaml.YAMLError("aliases (*name) are not supported; write the value out")
        return super().compose_node(parent, index)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            keys = [key.value for key, _ in node.value]
            raise yaml.YAMLError(f"{max(keys, key=keys.count)!r} is given twice")
        return {key: None if value in ("", "~", "null") else value for key, value in mapping.items()}


def built_in_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(BUILT_IN.glob("*.yaml"))}


def _read(path: Path) -> Json:
    data = read_bytes(path, LARGEST_RECIPE).replace("\N{NO-BREAK SPACE}".encode(), b" ")  # pasted from a web page
    try:
        if data.count(b"[") + data.count(b"{") > 1000:  # YAML's scanner is quadratic in their depth
            raise yaml.YAMLError("it has more brackets than any recipe needs")
        document = yaml.load(data, _StrictLoader)
        if not isinstance(document, dict):
            raise MoeqError("It must hold `key: value` lines, such as `scheme: mxfp4`.")
        document = {key.lower(): value for key, value in document.items()}
        if (version := document.pop("version", str(FORMAT_VERSION))) != str(FORMAT_VERSION):
            raise MoeqError(f"It has version {version}, and this moeq reads {FORMAT_VERSION}. Upgrade moeq.")
        return _with_text_found(_parse(document), path.parent)
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        raise MoeqError(f"Recipe {path} is not valid YAML: {' '.join(str(error).split())}") from None
    except MoeqError as error:
        raise MoeqError(f"Recipe {path}: {error}") from None


def _with_text_found(settings: Json, folder: Path) -> Json:
    """A local text is recorded by its whole path, so that the saved recipe works from anywhere."""
    text = settings.get("calibration")
    if text and text != DEFAULT_TEXT and (path := folder / expanded(text)).exists():
        return settings | {"calibration": str(path.resolve())}
    return settings


def load_recipe(name: str | Path | None = None, **flags: Any) -> Recipe:
    """A built-in recipe or a file, overridden by each flag that is not None."""
    settings = {}
    if name is not None:
        path = expanded(name)
        is_path = path.is_file() or path.suffix.lower() in (".yaml", ".yml", ".json") or len(path.parts) > 1
        settings = _read(path if is_path else look_up("recipe", str(name), built_in_recipes()))
    given = _with_text_found(_parse(flags), Path())
    if given.get("scheme", settings.get("scheme")) != settings.get("scheme"):
        settings.pop("group_size", None)  # it belonged to the recipe's scheme
    if given.keys() & {"engine", "target"}:
        settings.pop("format", None)  # they choose one themselves
    elif "format" in given and "engine" not in settings:
        settings.pop("target", None)  # alone, it stood for format moeq
    recipe = Recipe(**(settings | given))
    return replace(recipe, scheme="mxfp4") if recipe.bits and not recipe.scheme else recipe
