"""A kind of GPU with the engine that runs on it."""

from dataclasses import dataclass

from moeq.engines.chips import CHIPS, kernel_target_named
from moeq.engines.engine import Engine
from moeq.engines.gpus import GIB, Gpu
from moeq.engines.row import Support
from moeq.engines.support import ALIASES, ENGINES, SERVING_ENGINES
from moeq.errors import MoeqError, look_up
from moeq.formats.targets import Target

USED_SHARE = 0.9
"""The share of a GPU's memory that engines take unless they are told otherwise. vLLM's is 0.92."""
RESERVE = GIB
"""What is kept of that share for activations and CUDA graphs."""


@dataclass(frozen=True)
class Server:
    """A kind of GPU and an engine."""

    gpu: Gpu
    engine: Engine

    @property
    def chip(self) -> str:
        return self.gpu.chip

    @property
    def target(self) -> Target:
        """The layouts and padding of the chip's kernels."""
        return kernel_target_named(self.chip)

    @property
    def rows(self) -> list[Support]:
        """What the engine loads on the chip by itself."""
        standard = self.engine.formats
        return [row for row in self.engine.rows if self.chip in row.chips and row.format in standard]

    @property
    def formats(self) -> list[str]:
        """The formats of `rows`."""
        return list(dict.fromkeys(row.format for row in self.rows))

    @property
    def room(self) -> int:
        """The bytes of each GPU that are left for weights and the KV cache."""
        return max(0, int(USED_SHARE * self.gpu.memory) - RESERVE)


def choose_server(gpu: Gpu, engine_name: str | None, model_type: str) -> Server:
    """Return a GPU with the named engine, or else with the first that has both the chip and the model."""
    engines = dict.fromkeys([*SERVING_ENGINES, *ENGINES.values()])
    on_chip = [engine for engine in engines if Server(gpu, engine).rows]
    able = [engine for engine in on_chip if engine.formats_for(model_type)]
    if not able:
        raise MoeqError(f"No engine is known to load {model_type} models on the {gpu.label}. See `moeq list engines`.")
    engine = able[0] if engine_name is None else look_up("engine", engine_name, ENGINES, ALIASES)
    if engine not in able:
        lack = f"load {model_type} models" if engine in on_chip else f"run on {CHIPS[gpu.chip]}"
        others = " or ".join(other.name for other in able)
        raise MoeqError(f"{engine.name} is not known to {lack}. For the {gpu.label}, give --engine {others}.")
    return Server(gpu, engine)
