"""What a family is. Tensor names are relative to the MoE block; one that starts with `../` lies beside it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from moeq.families.config import Settings
from moeq.families.conventions import named
from moeq.formats.moe import Activation, Routing
from moeq.formats.naming import WeightName


@dataclass(frozen=True)
class Shared:
    """The experts that every token passes through."""

    weight_names: tuple[WeightName, ...]
    """The last is `down`."""
    gate: str | None = None
    """A weight [1, H]; the sigmoid of its product with the token multiplies the output."""
    activation: Callable[[Settings], Activation] | None = None
    """Where it is not that of the routed experts."""
    weight: Callable[[Settings], float] = lambda _: 1.0


@dataclass(frozen=True)
class Family:
    name: str
    model_types: tuple[str, ...]
    namings: tuple[str, ...]
    """Keys of `NAMINGS`. The first is the form that transformers loads unquantized."""
    router: str
    """The router's weight."""
    routing: Callable[[Settings], Routing]
    router_parts: Mapping[str, str] = field(default_factory=dict, hash=False)
    """The router's other tensors, by the names under which `runtime.router` takes them."""
    shared: Shared | None = None
    activation: Callable[[Settings], Activation] = named
    before: tuple[str, ...] = ()
    """Modules between the block's input and the routed experts: linear ones, or RMS norms."""
    after: tuple[str, ...] = ()
    """Likewise, after their weighted sum."""
    optional: Mapping[str, str] = field(default_factory=dict, hash=False)
    """Parts that only some models have ("shared", or a name above), each with the config key that promises it."""


def tensor_name(block: str, relative: str) -> str:
    return f"{block.rpartition('.')[0]}.{relative[3:]}" if relative.startswith("../") else f"{block}.{relative}"
