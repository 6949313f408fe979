"""The values that flags take, for their help and for shell completion.

`moeq --help` imports this module, so a table is imported only when its values are asked for.
"""

from collections.abc import Callable, Iterable

from moeq.device import DEVICES
from moeq.formats.schemes import SCHEMES
from moeq.listing import LISTS, list_rows


def _names_in(table: str) -> list[str]:
    return [row["name"] for row in list_rows(table)]


def _engines() -> Iterable[str]:
    from moeq.engines import ENGINES

    return ENGINES


def _gpus() -> Iterable[str]:
    from moeq.engines.gpus import GPUS

    return GPUS


def _formats() -> Iterable[str]:
    from moeq.formats.checkpoints.registry import FORMATS

    return FORMATS


def _methods() -> Iterable[str]:
    from moeq.pipeline.recipe_values import METHODS

    return METHODS


VALUES: dict[str, Callable[[], Iterable[str]]] = {
    "SCHEME": lambda: SCHEMES,
    "TARGET": lambda: [*_names_in("targets"), *_gpus()],
    "GPU": _gpus,
    "ENGINE": _engines,
    "FORMAT": _formats,
    "METHOD": _methods,
    "CACHE": lambda: ("fp8", "none"),
    "RECIPE": lambda: _names_in("recipes"),
    "DEVICE": lambda: DEVICES,
    "TABLE": lambda: LISTS,
}
"""The function that gives the values of each metavar, the word that stands for a flag's value in the help."""
