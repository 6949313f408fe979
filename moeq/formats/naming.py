"""The ways in which checkpoints name and stack the matrices of their experts."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class WeightName:
    """The name and arrangement of one stored matrix of an expert, whose tensors are `<prefix>.<stem><suffix>`."""

    stem: str
    """The module's name within the MoE layer. `{e}` stands for the expert's number, if each has its own tensors."""
    projections: tuple[str, ...]
    """The projections that the matrix holds: one of gate, up and down, or gate and up together."""
    weight: str = ".weight"
    """The suffix of the unquantized weight."""
    bias: str = ".bias"
    """The suffix of the bias."""
    interleaved: bool = False
    """Whether the rows alternate between gate and up. Otherwise all of gate's come first."""
    transposed: bool = False
    """Whether the weight is stored as [inputs, outputs]."""
    concatenated: bool = False
    """Whether the experts follow one another along the rows, with no axis of their own."""

    @property
    def per_expert(self) -> bool:
        """Whether each expert has tensors of its own."""
        return "{e}" in self.stem

    @property
    def stacked(self) -> bool:
        """Whether all experts are in one tensor, on a first axis of their own."""
        return not (self.per_expert or self.concatenated)

    def module(self, prefix: str, expert: int = 0, rank: int = 0) -> str:
        """Return the full name of this matrix's module in the MoE layer `prefix`."""
        return f"{prefix}.{self.stem.format(e=expert, rank=rank)}"


@dataclass(frozen=True)
class ExpertNaming:
    """One way in which checkpoints name and stack the matrices of an MoE layer's experts."""

    name: str
    weight_names: tuple[WeightName, ...]
    """The stored matrices of an expert. The last one is always down."""
    needs_bias: bool = False
    """Whether only the presence of biases tells this naming from another one."""

    @property
    def gated(self) -> bool:
        return any("gate" in weight_name.projections for weight_name in self.weight_names)

    @property
    def per_expert(self) -> "ExpertNaming":
        """The naming, with tensors for each expert, under which engines load these experts once they are quantized."""
        if self.weight_names[0].per_expert:
            return self
        return NAMINGS["per-expert" if self.gated else "per-expert-gateless"]

    @property
    def rearrangements(self) -> list[tuple[WeightName, ...]]:
        """The other ways in which quantizers store stacked experts: with their outputs first, and each one apart."""
        if not self.weight_names[0].stacked:
            return []
        upright = tuple(replace(weight_name, transposed=False) for weight_name in self.weight_names)
        apart = tuple(
            WeightName(f"experts.{{e}}.{one.stem.rpartition('.')[2]}", one.projections, interleaved=one.interleaved)
            for one in self.weight_names
        )
        is_named = any(naming.weight_names == upright for naming in NAMINGS.values())
        return [apart] if is_named else [upright, apart]


GATE_UP = ("gate", "up")


def _separate(pattern: str, **stems: str) -> tuple[WeightName, ...]:
    return tuple(WeightName(pattern.replace("*", stem), (projection,)) for projection, stem in stems.items())


def _fused(gate_up: str, down: str, interleaved: bool = False, transposed: bool = False) -> tuple[WeightName, ...]:
    return (
        WeightName(gate_up, GATE_UP, weight="", bias="_bias", interleaved=interleaved, transposed=transposed),
        WeightName(down, ("down",), weight="", bias="_bias", transposed=transposed),
    )


def _gateless(pattern: str, transposed: bool = False) -> tuple[WeightName, ...]:
    names = _separate(pattern, up="up_proj", down="down_proj")
    return tuple(replace(name, weight="", bias="_bias", transposed=transposed) for name in names)


NAMINGS = {
    naming.name: naming
    for naming in (
        ExpertNaming("per-expert", _separate("experts.{e}.*", gate="gate_proj", up="up_proj", down="down_proj")),
        ExpertNaming("per-expert-w123", _separate("experts.{e}.*", gate="w1", up="w3", down="w2")),
        ExpertNaming("per-expert-gateless", _separate("experts.{e}.*", up="up_proj", down="down_proj")),
        ExpertNaming("fused", _fused("experts.gate_up_proj", "experts.down_proj")),
        ExpertNaming(
            "gpt-oss",
            _fused("experts.gate_up_proj", "experts.down_proj", interleaved=True, transposed=True),
            needs_bias=True,
        ),
        ExpertNaming("fused-transposed", _fused("experts.gate_up_proj", "experts.down_proj", transposed=True)),
        ExpertNaming("granite", (WeightName("input_linear", GATE_UP), WeightName("output_linear", ("down",)))),
        ExpertNaming(
            "dbrx",
            (
                WeightName("experts.mlp.w1", ("gate",), weight="", concatenated=True),
                WeightName("experts.mlp.v1", ("up",), weight="", concatenated=True),
                WeightName("experts.mlp.w2", ("down",), weight="", transposed=True, concatenated=True),
            ),
        ),
        ExpertNaming("stacked", _separate("*", gate="gate_proj", up="up_proj", down="down_proj")),
        ExpertNaming("fused-interleaved", _fused("experts.w13_weight", "experts.w2_weight", interleaved=True)),
        ExpertNaming("mlx", _separate("switch_mlp.*", gate="gate_proj", up="up_proj", down="down_proj")),
        ExpertNaming(
            "aria",
            (
                WeightName("experts.fc1", GATE_UP, transposed=True),
                WeightName("experts.fc2", ("down",), transposed=True),
            ),
        ),
        ExpertNaming("fused-gateless", _gateless("experts.*")),
        ExpertNaming("stacked-gateless-transposed", _gateless("*", transposed=True)),
    )
}
"""Every naming of experts that moeq knows, by the name that families and kernel-ready configs give it."""
