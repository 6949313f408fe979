"""Which dialect the flags ask for, and which engines load what is written."""

from collections.abc import Sequence
from dataclasses import dataclass

from moeq.errors import MoeqError, look_up
from moeq.formats.dialects.base import Contents, Dialect
from moeq.formats.dialects.codec import ExpertShape
from moeq.formats.dialects.native import Native
from moeq.formats.dialects.table import DIALECTS, UNQUANTIZED
from moeq.formats.schemes import Scheme
from moeq.formats.targets import target_named

ENGINES: dict[str, object] = {}


@dataclass(frozen=True)
class Request:
    """What is to be written, and the flags as the user typed them."""

    model_type: str
    layers: Sequence[tuple[Scheme, ExpertShape]]
    linears: Sequence[Scheme] = ()
    """Of the source's quantized modules outside the experts."""
    target: str | None = None
    engine: str | None = None
    format: str | None = None
    tp: int = 1


@dataclass(frozen=True)
class Choice:
    dialect: Dialect
    schemes: list[Scheme]
    """One for each layer of the request, as the dialect, target and engine need it."""
    engine: str | None = None
    """Its canonical name."""


@dataclass(frozen=True)
class Loader:
    """An engine that loads a checkpoint rightly."""

    engine: str
    hardware: str
    tp: tuple[int, ...]
    evidence: str
    """Either "run" or "read from source"."""
    command: str
    """Serves the checkpoint, with `{model}` standing for its path or id."""
    note: str = ""


def choose(request: Request) -> Choice:
    """Refuses, with the nearest choice that works, what cannot be written or would not load."""
    if request.format:
        candidates = [look_up("format", request.format, DIALECTS)]
    elif request.target:
        candidates = [Native(target_named(request.target), request.tp)]
    else:
        block = all(scheme.weights.block[0] > 1 for scheme, _ in request.layers if scheme.quantized)
        candidates = [UNQUANTIZED, *[DIALECTS["fp8"]] * block, DIALECTS["compressed-tensors"]]
    for dialect in candidates:
        layers = [(dialect.adapt(scheme, shape), shape) for scheme, shape in request.layers]
        if not (refusal := next(filter(None, (dialect.refusal(*layer) for layer in layers)), None)):
            return Choice(dialect, [scheme for scheme, _ in layers])
    raise MoeqError(f"Cannot write format {dialect.name}: {refusal}.")


def loaders(model_type: str, dialect: Dialect, contents: Contents) -> list[Loader]:
    """Only `layers` and `linears` of the contents are looked at."""
    return []


def cautions(model_type: str, dialect: Dialect, contents: Contents) -> list[str]:
    """A sentence for each engine that would load this without an error and compute garbage."""
    return []
