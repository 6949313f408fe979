"""The formats of GPTQ and AWQ checkpoints, which moeq reads but does not write.

Both store a matrix with its inputs first, as `qweight`, `qzeros` and `scales`. A weight is (code - zero) x scale.
"""

from abc import abstractmethod
from dataclasses import replace

from moeq.errors import MoeqError
from moeq.formats.checkpoints.base import WORD_BITS, CheckpointFormat
from moeq.formats.checkpoints.metadata import CheckpointMetadata
from moeq.formats.checkpoints.output_manifest import OutputManifest, WriteOptions
from moeq.formats.checkpoints.stored_matrix import Reading, StoredMatrix
from moeq.formats.checkpoints.zero_points import RowsInWords
from moeq.formats.elements import FP16, INT2, INT4, INT8, ElementType
from moeq.formats.fields import Field, floats
from moeq.formats.layouts.shapes import SwapAxes, Transposed
from moeq.formats.layouts.shuffle import NIBBLE, Shuffle
from moeq.formats.layouts.values import FlipBits
from moeq.formats.schemes import WHOLE, QuantSpec, Scheme, identify
from moeq.formats.widening import GroupIndex, ZeroPoints
from moeq.json_types import Json

SIGN_BITS = {INT2: 0xAA, INT4: 0x88, INT8: 0x80}
"""The top bit of each code in a byte."""
SCALES = floats(".scales", "scales", FP16, SwapAxes())
G_IDX = Field(".g_idx", "I32", GroupIndex())
AWQ_CODES = Shuffle("awq_gemm", "N a4 b2, K -> K, N b2 a4", NIBBLE)
AWQ_SLOTS = (0, 4, 1, 5, 2, 6, 3, 7)
"""The nibble of a word in which AWQ puts each of eight outputs, as `AWQ_CODES` does."""


class PackedIntegers(CheckpointFormat):
    """What GPTQ and AWQ share. Each module's tensors show its width and group size, which a config may vary."""

    summary = "nothing that moeq writes"
    elements: tuple[ElementType, ...]

    @abstractmethod
    def stored_fields(self, element: ElementType, settings: Json) -> tuple[Field, ...]:
        """Return a matrix's tensors, with the codes first, or refuse a packing that is not the usual one."""

    @abstractmethod
    def is_plain(self, settings: Json) -> bool:
        """Return whether the config declares symmetric weights, with their groups in order."""

    def supports(self, scheme: Scheme) -> bool:
        return False

    def fields(self, scheme: Scheme) -> tuple[Field, ...]:
        raise ValueError(f"format {self.name} is only read")

    def build_config(self, manifest: OutputManifest, options: WriteOptions) -> dict[str, Json]:
        raise ValueError(f"format {self.name} is only read")

    def recognises(self, metadata: CheckpointMetadata) -> bool:
        if metadata.quant_method is None:  # older tools leave config.json as it was
            has_own_file = self.quant_config_files[0] in metadata.documents
            return has_own_file and any(name.endswith(".qweight") for name in metadata.tensors)
        return super().recognises(metadata)

    def parse_config(self, metadata: CheckpointMetadata, module: str) -> Scheme | None:
        reading = self.read_declared(StoredMatrix(metadata, module))
        return reading.scheme if reading else None

    def read_declared(self, matrix: StoredMatrix) -> Reading | None:
        """Widen a matrix unless it is symmetric, in 4 or 8 bits, and in whole groups that are in order."""
        if ".qweight" not in matrix.tensors or matrix.weight_name.transposed:
            return None
        settings = matrix.checkpoint.documents.get(self.quant_config_files[0], {}) | matrix.checkpoint.quantization
        element = self._element(matrix, settings)
        has_g_idx = G_IDX.suffix in matrix.tensors or _reorders_groups(settings)
        fields = [field for field in self.stored_fields(element, settings) if field != G_IDX or has_g_idx]
        weights = QuantSpec(element, scale=FP16)
        shape = Reading.of(matrix, Scheme("", weights), fields).shape
        if shape is None:
            return None
        group = _group_size(matrix, shape[1], settings)
        scheme = identify(replace(weights, block=(1, group)), None)
        scheme = matrix.metadata.with_scale_type(scheme, matrix.module + SCALES.suffix)
        keeps_codes = self.is_plain(settings) and element != INT2 and shape[1] % (group or shape[1]) == 0
        return replace(Reading.of(matrix, scheme, fields), widens=not keeps_codes)

    def _element(self, matrix: StoredMatrix, settings: Json) -> ElementType:
        """Return the type of a matrix's codes. Its zero points are as wide, and have one for each scale."""
        zeros, scales = matrix.tensors.get(".qzeros"), matrix.tensors.get(SCALES.suffix)
        bits = settings.get("bits") or settings.get("w_bit")
        if zeros and scales and zeros.shape[:-1] == scales.shape[:-1] and scales.nbytes:
            bits = WORD_BITS * zeros.shape[-1] // scales.shape[-1]
        element = next((element for element in self.elements if element.bits == bits), None)
        if element is None:
            widths = " or ".join(str(element.bits) for element in self.elements)
            raise MoeqError(
                f"{matrix.module} is in {self.name.upper()} with codes of {bits} bits, and moeq reads those of "
                f"{widths}. Start from the unquantized model."
            )
        return element

    def _unknown_packing(self, packing: str) -> MoeqError:
        return MoeqError(
            f"config.json declares {self.name.upper()} weights that are packed for {packing!r}, which moeq cannot "
            "read. Start from the unquantized model."
        )


def _group_size(matrix: StoredMatrix, columns: int, settings: Json) -> int:
    """Return the declared group size, unless a matrix's scales show that it has one of its own."""
    declared = max(int(settings.get("group_size") or settings.get("q_group_size") or WHOLE), WHOLE)
    scales = matrix.tensors.get(SCALES.suffix)
    if scales is None or len(scales.shape) != 2 or not scales.nbytes:
        return declared
    groups = scales.shape[0]
    if declared and -(-columns // declared) == groups:
        return declared
    if groups == 1:
        return WHOLE
    own, left_over = divmod(columns, groups)
    return own if own.bit_count() == 1 and not left_over else declared


class Gptq(PackedIntegers):
    """The format of AutoGPTQ, GPTQModel and AutoRound, in which each word holds consecutive inputs."""

    name = quant_method = "gptq"
    quant_config_files = ("quantize_config.json",)
    elements = (INT2, INT4, INT8)

    def stored_fields(self, element: ElementType, settings: Json) -> tuple[Field, ...]:
        packing = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
        if settings.get("is_marlin_format") or packing not in ("gptq", "gptq_v2"):
            raise self._unknown_packing("marlin" if settings.get("is_marlin_format") else packing)
        codes = Field(".qweight", "I32", "codes", (FlipBits(SIGN_BITS[element]), Transposed(WORD_BITS // 8)))
        in_words = RowsInWords(element.bits, less=1 if packing == "gptq" else 0)
        return codes, SCALES, Field(".qzeros", "I32", ZeroPoints(), (in_words, SwapAxes())), G_IDX

    def is_plain(self, settings: Json) -> bool:
        """Hold for all modules or for none: `dynamic` gives some their own settings, under the writer's names."""
        rules = [settings | (rule or {}) for rule in (settings.get("dynamic") or {}).values()]
        return all(one.get("sym", True) and not _reorders_groups(one) for one in (settings, *rules))


def _reorders_groups(settings: Json) -> bool:
    return bool(settings.get("desc_act")) and not settings.get("static_groups") and settings.get("group_size") != -1


class Awq(PackedIntegers):
    """The GEMM format of AutoAWQ, in which each word holds eight outputs.

    AWQ's scaling of the inputs is folded into the norms and weights before them, so a module needs nothing else.
    """

    name = quant_method = "awq"
    quant_config_files = ("quant_config.json",)
    elements = (INT4,)

    def stored_fields(self, element: ElementType, settings: Json) -> tuple[Field, ...]:
        packing = str(settings.get("version") or settings.get("format") or "gemm").lower()
        if packing != "gemm" or settings.get("backend") == "llm-awq":
            raise self._unknown_packing("llm-awq" if packing == "gemm" else packing)
        codes = Field(".qweight", "I32", "codes", (FlipBits(SIGN_BITS[element]), AWQ_CODES))
        return codes, SCALES, Field(".qzeros", "I32", ZeroPoints(), (RowsInWords(element.bits, AWQ_SLOTS), SwapAxes()))

    def is_plain(self, settings: Json) -> bool:
        return not settings.get("zero_point", True)
