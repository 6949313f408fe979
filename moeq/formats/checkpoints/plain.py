"""The formats that declare nothing: that of unquantized checkpoints, and that of tensors which speak for themselves."""

from moeq.formats.checkpoints.base import CheckpointFormat
from moeq.formats.checkpoints.metadata import CheckpointMetadata
from moeq.formats.checkpoints.output_manifest import OutputManifest, WriteOptions
from moeq.formats.fields import Field
from moeq.formats.naming import ExpertNaming, WeightName
from moeq.formats.schemes import Scheme
from moeq.json_types import Json


class Plain(CheckpointFormat):
    """The format that keeps experts in bf16, fp16 or fp32, under the model's own names."""

    name = "plain"
    quant_method = None
    summary = "only unquantized experts"
    needs_quantized_layer = False

    def supports(self, scheme: Scheme) -> bool:
        return False

    def fields(self, scheme: Scheme) -> tuple[Field, ...]:
        raise ValueError(f"format {self.name} has no tensors for {scheme}")

    def weight_names(self, naming: ExpertNaming) -> tuple[WeightName, ...]:
        return naming.weight_names

    def parse_config(self, metadata: CheckpointMetadata, module: str) -> Scheme | None:
        return None

    def build_config(self, manifest: OutputManifest, options: WriteOptions) -> dict[str, Json]:
        return {}


class Undeclared(Plain):
    """The format of quantized tensors under no `quant_method` that moeq knows. It is only read."""

    name = "undeclared"
