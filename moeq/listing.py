"""The rows that `moeq list` prints.

`moeq --help` imports this module, so each table that needs numpy or pydantic is imported only when it is listed.
"""

from collections.abc import Callable, Mapping

from moeq.errors import look_up
from moeq.formats.schemes import ALIASES, SCHEMES, QuantSpec
from moeq.json_types import Json


def _scheme_rows() -> list[Json]:
    return [
        {
            "name": name,
            "aliases": _aliases_of(name, ALIASES),
            "bits": round(scheme.weights.bits_per_weight, 3),
            "weights": _spec_text(scheme.weights, "row"),
            "activations": _spec_text(scheme.activations, "token"),
        }
        for name, scheme in SCHEMES.items()
    ]


def _target_rows() -> list[Json]:
    from moeq.formats import targets

    return [
        {
            "name": name,
            "aliases": _aliases_of(name, targets.ALIASES),
            "chips": target.chips,
            "schemes": [scheme for scheme in SCHEMES if scheme in target.kernels],
        }
        for name, target in targets.TARGETS.items()
    ]


def _engine_rows() -> list[Json]:
    from moeq.engines import support_rows

    return support_rows()


def _family_rows() -> list[Json]:
    from moeq.families import FAMILIES

    return [
        {"name": family.name, "model_types": list(family.model_types), "storage": list(family.namings)}
        for family in FAMILIES
    ]


def _recipe_rows() -> list[Json]:
    """Return each built-in recipe's name and purpose, which is the comment on the first line of its file."""
    from moeq.pipeline.recipe import built_in_recipes

    first_lines = {name: path.read_text("utf-8").partition("\n")[0] for name, path in built_in_recipes().items()}
    return [{"name": name, "purpose": line.lstrip("# ")} for name, line in first_lines.items()]


LISTS: dict[str, Callable[[], list[Json]]] = {
    "schemes": _scheme_rows,
    "targets": _target_rows,
    "engines": _engine_rows,
    "families": _family_rows,
    "recipes": _recipe_rows,
}
"""The tables that `moeq list` shows, each with the function that makes its rows."""


def list_rows(what: str) -> list[Json]:
    """Return the rows of one of `LISTS`, named in the plural or the singular."""
    singulars = {name.removesuffix("s"): name for name in LISTS} | {"family": "families"}
    return look_up("list", what, LISTS, singulars)()


def _aliases_of(name: str, aliases: Mapping[str, str]) -> list[str]:
    return [alias for alias, meaning in aliases.items() if meaning == name]


def _spec_text(spec: QuantSpec | None, row: str) -> str:
    """Return a spec in words. `row` is the word for a row of the operand: "row" or "token"."""
    if spec is None:
        return "16-bit"
    if spec.scale is None:
        return spec.element.name
    text = f"{spec.element.name}, {spec.scale.name} scale per {_granularity(spec, row)}"
    if spec.has_global_scale:
        text += ", fp32 global scale"
    if spec.static:
        text += ", calibrated"
    return text


def _granularity(spec: QuantSpec, row: str) -> str:
    """Return what one scale covers: a block, a group, a row or the tensor."""
    rows, columns = spec.block
    if rows > 1:
        return f"{rows}x{columns}"
    if columns:
        return str(columns)
    return "tensor" if spec.per_tensor else row
