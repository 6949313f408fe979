"""The kernel-ready format: experts stacked, padded and shuffled for one target, under a name that engines refuse."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from moeq.errors import MoeqError
from moeq.formats.checkpoints.base import CheckpointFormat
from moeq.formats.checkpoints.metadata import CheckpointMetadata
from moeq.formats.checkpoints.output_manifest import OutputManifest, WriteOptions
from moeq.formats.codec import ExpertCodec
from moeq.formats.dtypes import DTYPE_OF
from moeq.formats.elements import ELEMENT_TYPES, FP32, INT8
from moeq.formats.fields import Field, floats
from moeq.formats.layouts.values import FLAT, SCALAR
from moeq.formats.moe import ExpertShape, rank_channels
from moeq.formats.naming import GATE_UP, NAMINGS, ExpertNaming, WeightName
from moeq.formats.schemes import Scheme
from moeq.formats.targets import TARGETS, MatrixInfo, Target
from moeq.json_types import Json

FORMAT_VERSION = 1


def plain_fields(scheme: Scheme, prefix: str) -> dict[str, Field]:
    """Each part of a matrix in its natural type and order, by the part's name."""
    spec = scheme.weights
    dtype = DTYPE_OF.get(spec.element, "I8" if spec.element == INT8 else "U8")
    fields = {"codes": Field(f"{prefix}weight", dtype, "codes")}
    if spec.scale is not None:
        fields["scales"] = floats(f"{prefix}weight_scale", "scales", spec.scale, *[SCALAR] * spec.per_tensor)
    if spec.has_global_scale:
        fields["global_scale"] = floats(f"{prefix}weight_scale_2", "global_scale", FP32, SCALAR)
    if scheme.static:
        fields["input_scale"] = floats(f"{prefix}input_scale", "input_scale", FP32, SCALAR)
    return fields


@dataclass(frozen=True)
class Native(CheckpointFormat):
    """Reading takes the target and the tensor-parallel size from the config, not from this instance."""

    target: Target | None = None
    tp: int = 1

    name = "moeq"
    quant_method = "moeq"
    summary = "the schemes that its target has a kernel for"
    mixes_schemes = True
    needs_quantized_layer = False
    kernel_ready = True

    def supports(self, scheme: Scheme) -> bool:
        return self.target is not None and scheme.name in self.target.kernels

    def read_target(self, metadata: CheckpointMetadata) -> str | None:
        return str(metadata.quantization["target"])

    def adapt(self, scheme: Scheme, shape: ExpertShape) -> Scheme:
        assert self.target is not None
        return self.target.adapt(scheme, shape, self.tp)

    def unsupported_reason(self, scheme: Scheme, shape: ExpertShape) -> str | None:
        assert self.target is not None
        if reason := self.target.unsupported_reason(scheme, shape):
            return reason
        try:
            rank_channels(shape.intermediate, scheme, self.tp)
        except MoeqError:
            return f"{shape.intermediate} channels of {scheme} would leave a rank empty at --tp {self.tp}"
        return None

    def fields(self, scheme: Scheme) -> tuple[Field, ...]:
        """Only for modules outside the experts, which no target rearranges."""
        return tuple(plain_fields(scheme, ".").values())

    def supports_linear(self, linear: Scheme, experts: Sequence[Scheme]) -> bool:
        return True

    def codec(self, scheme: Scheme, shape: ExpertShape, naming: ExpertNaming) -> ExpertCodec:
        assert self.target is not None
        adapted = self.adapt(scheme, shape)
        if refusal := self.unsupported_reason(scheme, shape):
            raise MoeqError(f"These experts cannot be laid out: {refusal}.")
        if (adapted.weights, adapted.down_rotation) != (scheme.weights, scheme.down_rotation):
            raise MoeqError(
                f"Target {self.target.name} takes another variant of {scheme.name} than these experts have. "
                f"Use `moeq quantize --target {self.target.name}` on the original model."
            )
        kernel = self.target.kernel(scheme)
        share = replace(shape, intermediate=len(rank_channels(shape.intermediate, scheme, self.tp)[0]))
        multiples = kernel.padding(scheme, share)
        fields = plain_fields(scheme, "_")
        if shape.bias is not None:
            fields["bias"] = floats("_bias", "bias", shape.bias)
        prefix = "experts." if self.tp == 1 else "experts.rank{rank}."
        sizes = ExpertCodec(scheme, shape, naming, (), self.tp, multiples).padded
        weight_names = []
        for weight_name in (
            WeightName(prefix + "w13", GATE_UP if shape.gated else ("up",)),
            WeightName(prefix + "w2", ("down",)),
        ):
            arranged = kernel.arrange(fields, MatrixInfo(scheme, weight_name.projections, *sizes))
            weight_names.append((weight_name, tuple(one.then(FLAT) if one.part == "bias" else one for one in arranged)))
        # Quantized experts forget a stacked origin, as in every other format, so that all routes give one config.
        naming = naming.per_expert if scheme.quantized else naming
        return ExpertCodec(scheme, shape, naming, tuple(weight_names), self.tp, multiples)

    def build_config(self, manifest: OutputManifest, options: WriteOptions) -> dict[str, Json]:
        assert self.target is not None
        layers: dict[ExpertCodec, list[str]] = {}
        linears: dict[Scheme, list[str]] = {}
        for block, codec in manifest.layers.items():
            layers.setdefault(codec, []).append(block)
        for module, scheme in manifest.linears.items():
            linears.setdefault(scheme, []).append(module)
        config = {
            "quant_method": self.quant_method,
            "format_version": FORMAT_VERSION,
            "target": self.target.name,
            "tp": self.tp,
            "experts": [_describe(codec) | {"blocks": blocks} for codec, blocks in layers.items()],
            "linears": [{"scheme": scheme.to_json(), "modules": modules} for scheme, modules in linears.items()],
        }
        return {"quantization_config": config}

    def parse_config(self, metadata: CheckpointMetadata, module: str) -> Scheme | None:
        groups = metadata.quantization["linears"]
        return next((Scheme.from_json(group["scheme"]) for group in groups if module in group["modules"]), None)

    def read_layer(
        self, metadata: CheckpointMetadata, block: str, naming: ExpertNaming, count: int | None
    ) -> ExpertCodec | None:
        config = metadata.quantization
        if config.get("format_version") != FORMAT_VERSION:
            raise MoeqError(
                f"config.json has moeq format version {config.get('format_version')!r}, and this moeq reads "
                f"version {FORMAT_VERSION}. Upgrade moeq."
            )
        group = next((group for group in config["experts"] if block in group["blocks"]), None)
        if group is None:
            return None
        saved = group["shape"]
        count, hidden, intermediate = sizes = [int(saved[key]) for key in ("count", "hidden", "intermediate")]
        shape = ExpertShape(
            count, hidden, intermediate, bool(saved["gated"]), saved["bias"] and ELEMENT_TYPES[saved["bias"]]
        )
        held = sum(tensor.nbytes for name, tensor in metadata.tensors.items() if name.startswith(f"{block}.experts."))
        if min(sizes) < 1 or not 1 <= config["tp"] <= shape.intermediate or shape.count * shape.weights_each > 4 * held:
            raise MoeqError(f"The tensors of {block} cannot hold what config.json describes. Fetch the model again.")
        if config["target"] not in TARGETS:
            raise MoeqError(f"config.json has target {config['target']!r}, which this moeq lacks. Upgrade moeq.")
        writer = Native(TARGETS[config["target"]], config["tp"])
        codec = writer.codec(Scheme.from_json(group["scheme"]), shape, NAMINGS[group["storage"]])
        if _describe(codec) | {"blocks": group["blocks"]} != group:
            raise MoeqError(
                f"config.json gives {block} layouts that are not those of target {config['target']}. "
                "Restore the config that moeq wrote, or upgrade moeq."
            )
        return codec


def _describe(codec: ExpertCodec) -> Json:
    bias = codec.shape.bias
    return {
        "scheme": codec.scheme.to_json(),
        "shape": asdict(codec.shape) | {"bias": bias and bias.name},
        "padded_shape": dict(zip(("hidden", "intermediate_per_rank"), codec.padded, strict=True)),
        "storage": codec.naming.name,
        "layouts": {
            weight_name.stem.rpartition(".")[2] + field.suffix: [layout.name for layout in field.chain]
            for weight_name, fields in codec.fields
            for field in fields
        },
    }
