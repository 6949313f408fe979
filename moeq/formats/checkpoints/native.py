"""The kernel-ready format: experts stacked, padded and shuffled for one target, under a `quant_method` of its own.

Writing follows the target's table. Reading follows only what the config records, so the tables are free to change.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from moeq.errors import MoeqError
from moeq.formats.checkpoints.base import CheckpointFormat
from moeq.formats.checkpoints.kv_cache import DYNAMIC, FUSED, LATENT, CacheStorage
from moeq.formats.checkpoints.metadata import CheckpointMetadata
from moeq.formats.checkpoints.native_config import (
    RESTORE,
    build_entry,
    check_decodes,
    parse_entry,
    plain_fields,
    stacked_names,
)
from moeq.formats.checkpoints.native_versions import FORMAT_VERSION, as_in_version, check_version
from moeq.formats.checkpoints.output_manifest import OutputManifest, WriteOptions, names_by_scheme
from moeq.formats.codec import ExpertCodec
from moeq.formats.fields import Field
from moeq.formats.layouts.shapes import FLAT
from moeq.formats.moe import ExpertShape, rank_channels
from moeq.formats.naming import ExpertNaming
from moeq.formats.schemes import Scheme
from moeq.formats.targets import TARGETS, MatrixInfo, Target
from moeq.formats.targets.base import with_layout
from moeq.json_types import Json

log = logging.getLogger("moeq")

FLATTEN_BIAS = with_layout(bias=FLAT)
"""The last edit of every matrix's fields. Until then a bias is [N, 1], so that layouts of rows apply to it."""


@dataclass(frozen=True)
class Native(CheckpointFormat):
    """The format `moeq`, for one target and tensor-parallel size. Without a target it can only read."""

    target: Target | None = None
    tp: int = 1

    name = "moeq"
    quant_method = "moeq"
    summary = "the schemes that its target has a kernel for"
    mixes_schemes = True
    needs_quantized_layer = False
    kernel_ready = True
    unquantized_roles = ()
    cache_storage = CacheStorage(
        {"k": ".k_scale", "v": ".v_scale", "q": ".q_scale", "prob": ".prob_scale"}, holds=(DYNAMIC, LATENT, FUSED)
    )

    def supports(self, scheme: Scheme) -> bool:
        return self.target is not None and self.target.kernel(scheme) is not None

    def supports_linear(self, linear: Scheme, experts: Sequence[Scheme]) -> bool:
        """Return True, since no target lays out the modules outside the experts."""
        return True

    def adapt(self, scheme: Scheme, shape: ExpertShape) -> Scheme:
        return self.target.adapt(scheme, shape, self.tp) if self.target else scheme

    def unsupported_reason(self, scheme: Scheme, shape: ExpertShape) -> str | None:
        return self._no_layout_reason(scheme, shape) or self._kernel_refusal(scheme, shape)

    def _kernel_refusal(self, scheme: Scheme, shape: ExpertShape) -> str | None:
        kernel = self.target.kernel(scheme) if self.target else None
        return kernel.refusal(self.adapt(scheme, shape), shape) if kernel else None

    def _no_layout_reason(self, scheme: Scheme, shape: ExpertShape) -> str | None:
        if self.target is None:
            return "it needs --target"
        if reason := self.target.unsupported_reason(scheme):
            return reason
        try:
            rank_channels(shape.intermediate, scheme, self.tp)
        except MoeqError:
            return f"{shape.intermediate} channels of {scheme} would leave a rank empty at --tp {self.tp}"
        return None

    def fields(self, scheme: Scheme) -> tuple[Field, ...]:
        return tuple(plain_fields(scheme, None, ".").values())

    def codec(self, scheme: Scheme, shape: ExpertShape, naming: ExpertNaming) -> ExpertCodec:
        if reason := self._no_layout_reason(scheme, shape):
            raise MoeqError(f"These experts cannot be laid out: {reason}.")
        assert self.target is not None
        adapted, kernel = self.adapt(scheme, shape), self.target.kernel(scheme)
        if kernel is None or (adapted.weights, adapted.down_rotation) != (scheme.weights, scheme.down_rotation):
            raise MoeqError(
                f"Target {self.target.name} takes another variant of {scheme.name} than these experts have. "
                f"Use `moeq quantize --target {self.target.name}` on the original model."
            )
        widest_share = rank_channels(shape.intermediate, scheme, self.tp)[0]
        padded = kernel.padded(scheme, replace(shape, intermediate=len(widest_share)))
        fields = []
        for weight_name in stacked_names(shape.gated, self.tp):
            info = MatrixInfo(scheme, weight_name.projections, *padded)
            arranged = kernel.arrange(plain_fields(scheme, shape.bias, "_"), info)
            fields.append((weight_name, tuple(FLATTEN_BIAS(arranged, info).values())))
        if scheme.quantized:  # a stacked origin is forgotten, as in every format, so that all routes give one config
            naming = naming.per_expert
        return ExpertCodec(scheme, shape, naming, tuple(fields), self.tp, padded)

    def build_config(self, manifest: OutputManifest, options: WriteOptions) -> dict[str, Json]:
        assert self.target is not None
        layers: dict[ExpertCodec, list[str]] = {}
        for prefix, codec in manifest.layers.items():
            layers.setdefault(codec, []).append(prefix)
        linears = names_by_scheme(manifest.linears)
        config = {
            "quant_method": self.quant_method,
            "format_version": FORMAT_VERSION,
            "target": self.target.name,
            "tp": self.tp,
            "experts": [build_entry(codec) | {"blocks": prefixes} for codec, prefixes in layers.items()],
            "linears": [{"scheme": scheme.to_json(), "modules": modules} for scheme, modules in linears.items()],
            **manifest.kv_cache_keys,
        }
        return {"quantization_config": config}

    def parse_config(self, metadata: CheckpointMetadata, module: str) -> Scheme | None:
        for entry in metadata.quantization["linears"]:
            if module in entry["modules"]:
                return Scheme.from_json(entry["scheme"])
        return None

    def read_target(self, metadata: CheckpointMetadata) -> str:
        return str(metadata.quantization["target"])

    def read_layer(
        self, metadata: CheckpointMetadata, prefix: str, naming: ExpertNaming, count: int | None
    ) -> ExpertCodec | None:
        config = metadata.quantization
        check_version(config.get("format_version"), "config.json")
        entry = next((entry for entry in config["experts"] if prefix in entry["blocks"]), None)
        if entry is None:
            return None
        current, target_name = parse_entry(entry, config["tp"], prefix, metadata.tensors), self.read_target(metadata)
        codec = as_in_version(config["format_version"], current)
        if mismatch := target_mismatch(codec, target_name):
            check_decodes(codec, prefix, metadata.tensors)
            if prefix == entry["blocks"][0]:
                log.warning(
                    "%s %s, so it is read as config.json says. If another version of moeq wrote it, `moeq convert "
                    "--target` lays it out anew. Otherwise: %s",
                    prefix,
                    mismatch,
                    RESTORE,
                )
        elif prefix == entry["blocks"][0]:
            _warn_if_misread(prefix, codec, TARGETS[target_name], is_outdated=codec != current)
        return codec


def _warn_if_misread(prefix: str, codec: ExpertCodec, target: Target, is_outdated: bool) -> None:
    """Warn of a layer that an earlier release wrote, and that moeq reads rightly but its target's kernel would not."""
    if reason := Native(target, codec.tp).unsupported_reason(codec.scheme, codec.shape):
        log.warning("Only moeq's own kernels compute %s rightly: %s.", prefix, reason)
    elif is_outdated:
        log.warning(
            "The folded scales of %s are those of format version 1, which are 1.8%% too small for FastDeploy's "
            "kernel. moeq's own kernels do not read them. `moeq convert --target %s` mends them, with no rounding.",
            prefix,
            target.name,
        )


def target_mismatch(codec: ExpertCodec, target_name: str) -> str | None:
    """Return how a layer that was read differs from what this moeq writes for its target, or None if it does not.

    The words follow the layer's name in a sentence. Either another version wrote the layer, or its config is damaged.
    """
    if target_name not in TARGETS:
        return f"is declared for target {target_name!r}, which this moeq lacks"
    try:
        wanted = Native(TARGETS[target_name], codec.tp).codec(codec.scheme, codec.shape, codec.naming)
        if build_entry(wanted) == build_entry(codec):
            return None
    except MoeqError:
        return f"is declared in a scheme that target {target_name} does not take"
    return f"is declared with layouts or padding that are not those of target {target_name}"
