"""The variant of Quark's format in which AMD publishes gpt-oss, and which engines read by a loader of its own."""

from collections.abc import Sequence

from moeq.formats.checkpoints.metadata import CheckpointMetadata
from moeq.formats.checkpoints.quark import Quark
from moeq.formats.moe import ExpertShape
from moeq.formats.naming import GATE_UP, ExpertNaming, WeightName
from moeq.formats.schemes import SCHEMES, Scheme

SCHEME = SCHEMES["mxfp4-a8"].with_static_activations()
"""The one scheme for which vLLM, SGLang and ATOM all have a kernel behind this loader."""
WEIGHT_NAMES = (
    WeightName("experts.{e}.gate_up_proj", GATE_UP, interleaved=True),
    WeightName("experts.{e}.down_proj", ("down",)),
)


class QuarkGptOss(Quark):
    """Quark's format, with each expert's gate and up in one matrix whose rows alternate."""

    name = "quark-gpt-oss"
    model_types = ("gpt_oss",)
    mixes_schemes = False
    summary = "mxfp4-a8 with static activations"

    def recognises(self, metadata: CheckpointMetadata) -> bool:
        is_gpt_oss = metadata.documents["config.json"].get("model_type") in self.model_types
        is_joined = any(name.endswith(".experts.0.gate_up_proj.weight") for name in metadata.tensors)
        return super().recognises(metadata) and is_gpt_oss and is_joined

    def supports(self, scheme: Scheme) -> bool:
        return scheme == SCHEME

    def unsupported_reason(self, scheme: Scheme, shape: ExpertShape) -> str | None:
        if not scheme.quantized:
            return "engines take all of its layers for MXFP4, so none can stay unquantized"
        return super().unsupported_reason(scheme, shape)

    def supports_linear(self, linear: Scheme, experts: Sequence[Scheme]) -> bool:
        return False

    def weight_names(self, naming: ExpertNaming) -> tuple[WeightName, ...]:
        return WEIGHT_NAMES
