"""The ways in which checkpoints name and stack the matrices of their experts."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Slot:
    """One stored matrix. Its tensors are named `<block>.<stem><suffix>`."""

    stem: str
    """With `{e}`, each expert has tensors of its own; without, experts are stacked on the first axis."""
    projections: tuple[str, ...]
    weight: str = ".weight"
    bias: str = ".bias"
    interleaved: bool = False
    """Rows alternate between gate and up. Otherwise all of gate's come first."""
    transposed: bool = False
    """The unquantized weight is [in, out]."""
    concatenated: bool = False
    """Experts follow one another along the rows, with no axis of their own."""

    @property
    def per_expert(self) -> bool:
        return "{e}" in self.stem

    def module(self, block: str, expert: int = 0, rank: int = 0) -> str:
        return f"{block}.{self.stem.format(e=expert, rank=rank)}"


@dataclass(frozen=True)
class Storage:
    """The last slot is always `down`."""

    name: str
    slots: tuple[Slot, ...]
    needs_bias: bool = False
    """Only its biases tell it from another form."""

    @property
    def gated(self) -> bool:
        return any("gate" in slot.projections for slot in self.slots)

    @property
    def per_expert(self) -> "Storage":
        """The form that engines load quantized experts from."""
        return self if self.slots[0].per_expert else STORAGES["per-expert"]


GATE_UP = ("gate", "up")


def _separate(pattern: str, **stems: str) -> tuple[Slot, ...]:
    return tuple(Slot(pattern.replace("*", stem), (projection,)) for projection, stem in stems.items())


def _fused(gate_up: str, down: str, interleaved: bool = False, transposed: bool = False) -> tuple[Slot, ...]:
    return (
        Slot(gate_up, GATE_UP, "", "_bias", interleaved, transposed),
        Slot(down, ("down",), "", "_bias", transposed=transposed),
    )


STORAGES = {
    storage.name: storage
    for storage in (
        Storage("per-expert", _separate("experts.{e}.*", gate="gate_proj", up="up_proj", down="down_proj")),
        Storage("per-expert-w123", _separate("experts.{e}.*", gate="w1", up="w3", down="w2")),
        Storage("per-expert-gateless", _separate("experts.{e}.*", up="up_proj", down="down_proj")),
        Storage("fused", _fused("experts.gate_up_proj", "experts.down_proj")),
        Storage("gpt-oss", _fused("experts.gate_up_proj", "experts.down_proj", True, True), needs_bias=True),
        Storage("fused-transposed", _fused("experts.gate_up_proj", "experts.down_proj", transposed=True)),
        Storage("granite", (Slot("input_linear", GATE_UP), Slot("output_linear", ("down",)))),
        Storage(
            "dbrx",
            (
                Slot("experts.mlp.w1", ("gate",), "", concatenated=True),
                Slot("experts.mlp.v1", ("up",), "", concatenated=True),
                Slot("experts.mlp.w2", ("down",), "", transposed=True, concatenated=True),
            ),
        ),
        Storage("stacked", _separate("*", gate="gate_proj", up="up_proj", down="down_proj")),
        Storage("fused-interleaved", _fused("experts.w13_weight", "experts.w2_weight", interleaved=True)),
    )
}

LINEAR = Slot("", ("down",))
"""An ordinary linear module."""
