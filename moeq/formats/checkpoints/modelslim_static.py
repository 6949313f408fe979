"""msModelSlim's type `W8A8`, with static activations, which linear modules have and experts do not.

The engine computes (round(x / input_scale + input_offset) @ weight.T + quant_bias) * deq_scale, and adds no `bias`.
In an fp16 model, `deq_scale` is float32 bits in the low half of an int64.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from moeq.errors import MoeqError
from moeq.formats.checkpoints.stored_matrix import Reading, StoredMatrix
from moeq.formats.elements import BF16, FP16, FP32, ElementType
from moeq.formats.fields import Constant, Derived, Field, Matrix, floats, part_type
from moeq.formats.layouts.base import ArrayType
from moeq.formats.layouts.shapes import FLAT, Pad
from moeq.formats.layouts.values import Narrow
from moeq.formats.schemes import SCHEMES, QuantSpec

STATIC_W8A8 = SCHEMES["w8a8"].with_static_activations()


@dataclass(frozen=True)
class DeqScale(Derived):
    """The weights' scale times the inputs', with the latter rounded to the model's type, as the engine holds it."""

    model_element: ElementType

    def compute(self, matrix: Matrix) -> np.ndarray:
        input_scale = matrix.parts["input_scale"]
        if self.model_element == FP16:
            return matrix.parts["scales"] * input_scale.astype(np.float16)
        fraction, exponent = np.frexp(input_scale)  # bf16 has 8 significant bits
        return matrix.parts["scales"] * np.ldexp(np.rint(np.ldexp(fraction, 8)), exponent - 8)

    def array_type(self, spec: QuantSpec, rows: int, columns: int) -> ArrayType:
        return part_type(spec, "scales", rows, columns)

    def check(self, matrix: Matrix, stored: np.ndarray) -> Matrix:
        """Return `matrix` as it is, after refusing a `deq_scale` by which the engine would compute other values."""
        if not np.array_equal(stored, self.compute(matrix)):
            raise MoeqError(
                "A W8A8 module's deq_scale is not its weight_scale times its input_scale. "
                "Fetch the checkpoint again, or start from the unquantized model."
            )
        return matrix


@dataclass(frozen=True)
class QuantBias(Derived):
    """A module's bias in steps of its `deq_scale`, or zeros if it has no bias."""

    deq_scale: DeqScale
    reads_bias = True

    def compute(self, matrix: Matrix) -> np.ndarray:
        if matrix.bias is None:
            return np.zeros(*self.array_type(matrix.spec, *matrix.shape))
        with np.errstate(all="ignore"):
            steps = np.where(matrix.bias, np.rint(matrix.bias / self.deq_scale.compute(matrix)), 0)
        if not (np.abs(steps) < 2**30).all():  # the products' sum needs the rest
            raise MoeqError("the bias does not fit int32. Give the module dynamic w8a8 under `modules` in a recipe.")
        return steps.astype(np.int32)

    def array_type(self, spec: QuantSpec, rows: int, columns: int) -> ArrayType:
        return ArrayType((rows, 1), np.dtype(np.int32))


def static_fields(model_element: ElementType) -> tuple[Field, ...]:
    """Return the tensors that a module with symmetric static inputs has beside those of a dynamic one."""
    deq_scale = DeqScale(model_element)
    dtype, chain = ("I64", (Pad(columns=2), FLAT)) if model_element == FP16 else ("F32", (FLAT,))
    return (
        floats(".input_scale", "input_scale", FP32, FLAT),
        Field(".input_offset", "I8", Constant(0, "input_scale", np.int8), (FLAT,), fold=_all_zero),
        Field(".deq_scale", dtype, deq_scale, chain, fold=deq_scale.check),
        Field(".quant_bias", "I32", QuantBias(deq_scale), (FLAT,)),
    )


def read_static(matrix: StoredMatrix, dynamic_fields: Sequence[Field]) -> Reading:
    """Return the reading of a static module, given the fields of a dynamic one.

    Headers do not show whether `input_offset` is zero, but moeq stores its zero as int8. Floats may be any offset.
    """
    dtypes = {suffix: tensor.dtype for suffix, tensor in matrix.tensors.items()}
    if dtypes.get(".input_offset") != "I8":
        return _read_asymmetric(matrix, dynamic_fields[1:])
    *fields, quant_bias = static_fields(FP16 if dtypes.get(".deq_scale") == "I64" else BF16)
    if ".bias" not in dtypes:
        quant_bias = replace(quant_bias, fold=_all_zero)
    return Reading.of(matrix, STATIC_W8A8, [*dynamic_fields, *fields, quant_bias])


def _all_zero(matrix: Matrix, stored: np.ndarray) -> Matrix:
    """Return `matrix` as it is, after refusing an offset or a bias that its scheme has no place for."""
    if stored.any():
        raise MoeqError(
            "A W8A8 module has an int8 input_offset that is not zero, or a quant_bias and no bias. "
            "Fetch the checkpoint again, or start from the unquantized model."
        )
    return matrix


def _without_input_scale(matrix: Matrix, input_scale: np.ndarray) -> Matrix:
    return replace(matrix, scales=matrix.parts["scales"] / input_scale)


def _with_row_sums(matrix: Matrix, input_offset: np.ndarray) -> Matrix:
    """Return `matrix` with what the inputs' offset adds to each output in place of a bias, for `_without_bias`."""
    return replace(matrix, bias=matrix.codes.view(np.int8).sum(axis=1, keepdims=True) * input_offset)


def _without_bias(matrix: Matrix, quant_bias: np.ndarray) -> Matrix:
    """Return `matrix` with no bias, after refusing a `quant_bias` that does more than take the offset out again."""
    if not np.allclose(-quant_bias, matrix.parts["bias"], rtol=2**-7, atol=1):
        raise MoeqError(
            "A W8A8 module's quant_bias has a bias folded into it, and the checkpoint has no copy of that bias. "
            "Start from the unquantized model."
        )
    return replace(matrix, bias=None)


def _read_asymmetric(matrix: StoredMatrix, copies: Sequence[Field]) -> Reading:
    """Return the reading of a module with asymmetric inputs, which no scheme has, so that it is widened.

    It goes by `deq_scale`, as the engine does, and skips the `copies` of the weights' own scales.
    """
    scales = floats(".deq_scale", "scales", FP32, FLAT)
    if (stored := matrix.tensors.get(scales.suffix)) and stored.dtype == "I64":
        scales = Field(".deq_scale", "I64", "scales", (Pad(columns=2),))
    input_scale = Field(".input_scale", "F32", Constant(1, "input_scale"), (Narrow(FP32),), _without_input_scale)
    input_offset = Field(".input_offset", "F32", Constant(0, "input_scale"), (Narrow(FP32),))
    quant_bias = Field(".quant_bias", "I32", Constant(0, "bias", np.int32))
    if ".bias" not in matrix.tensors:
        input_offset, quant_bias = replace(input_offset, fold=_with_row_sums), replace(quant_bias, fold=_without_bias)
    skipped = [Field(one.suffix, "F32", Constant(0, "bias")) for one in copies]
    fields = Field(".weight", "I8", "codes"), scales, input_scale, input_offset, quant_bias, *skipped
    return replace(Reading.of(matrix, SCHEMES["w8a8"], fields), widens=True)
