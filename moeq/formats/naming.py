"""The ways in which checkpoints name and stack the matrices of their experts."""

from dataclasses import dataclass


@dataclass(frozen=True)
class WeightName:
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

    @property
    def stacked(self) -> bool:
        """Whether all experts are in one tensor, on a first axis of their own."""
        return not (self.per_expert or self.concatenated)

    def module(self, block: str, expert: int = 0, rank: int = 0) -> str:
        return f"{block}.{self.stem.format(e=expert, rank=rank)}"


@dataclass(frozen=True)
class ExpertNaming:
    """The last slot is always `down`."""

    name: str
    weight_names: tuple[WeightName, ...]
    needs_bias: bool = False
    """Only its biases tell it from another form."""

    @property
    def gated(self) -> bool:
        return any("gate" in weight_name.projections for weight_name in self.weight_names)

    @property
    def per_expert(self) -> "ExpertNaming":
        """The form that engines load quantized experts from."""
        return self if self.weight_names[0].per_expert else NAMINGS["per-expert"]


GATE_UP = ("gate", "up")


def _separate(pattern: str, **stems: str) -> tuple[WeightName, ...]:
    return tuple(WeightName(pattern.replace("*", stem), (projection,)) for projection, stem in stems.items())


def _fused(gate_up: str, down: str, interleaved: bool = False, transposed: bool = False) -> tuple[WeightName, ...]:
    return (
        WeightName(gate_up, GATE_UP, "", "_bias", interleaved, transposed),
        WeightName(down, ("down",), "", "_bias", transposed=transposed),
    )


NAMINGS = {
    naming.name: naming
    for naming in (
        ExpertNaming("per-expert", _separate("experts.{e}.*", gate="gate_proj", up="up_proj", down="down_proj")),
        ExpertNaming("per-expert-w123", _separate("experts.{e}.*", gate="w1", up="w3", down="w2")),
        ExpertNaming("per-expert-gateless", _separate("experts.{e}.*", up="up_proj", down="down_proj")),
        ExpertNaming("fused", _fused("experts.gate_up_proj", "experts.down_proj")),
        ExpertNaming("gpt-oss", _fused("experts.gate_up_proj", "experts.down_proj", True, True), needs_bias=True),
        ExpertNaming("fused-transposed", _fused("experts.gate_up_proj", "experts.down_proj", transposed=True)),
        ExpertNaming("granite", (WeightName("input_linear", GATE_UP), WeightName("output_linear", ("down",)))),
        ExpertNaming(
            "dbrx",
            (
                WeightName("experts.mlp.w1", ("gate",), "", concatenated=True),
                WeightName("experts.mlp.v1", ("up",), "", concatenated=True),
                WeightName("experts.mlp.w2", ("down",), "", transposed=True, concatenated=True),
            ),
        ),
        ExpertNaming("stacked", _separate("*", gate="gate_proj", up="up_proj", down="down_proj")),
        ExpertNaming("fused-interleaved", _fused("experts.w13_weight", "experts.w2_weight", interleaved=True)),
    )
}
