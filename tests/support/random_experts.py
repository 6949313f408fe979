"""Experts of random codes and scales, written to and read from a checkpoint in memory."""

import json

import ml_dtypes
import numpy as np

from moeq.formats.checkpoints.base import Contents, Stored
from moeq.formats.checkpoints.native import Native
from moeq.formats.elements import BF16, E4M3, E8M0, FP32, INT4_BALANCED
from moeq.formats.naming import STORAGES
from moeq.formats.targets import TARGETS
from moeq.formats.tensor import Expert, QuantizedTensor

BLOCK = "model.layers.0.mlp"
TYPES = {FP32: np.float32, BF16: ml_dtypes.bfloat16, E4M3: ml_dtypes.float8_e4m3fn, E8M0: ml_dtypes.float8_e8m0fnu}
PAIRS = [(target.name, scheme) for target in TARGETS.values() for scheme in target.kernels]


def random_expert(scheme, shape, seed=0):
    random, grid = np.random.default_rng(seed), scheme.weights

    def floats(size, number=FP32):
        return (2 ** random.uniform(-5, 5, size)).astype(TYPES[number]).astype(np.float32)

    def matrix(rows, columns, shared):
        codes = random.integers(256, size=(rows, columns * grid.element.bits // 8), dtype=np.uint8)
        if grid.element == E4M3:  # no quantizer writes negative zero
            codes[codes == 0x80] = 0
        if grid.element == INT4_BALANCED:
            codes[(codes & 15 == 8) | (codes >> 4 == 8)] = 0
        scales = grid.scale and (shared[0] if grid.per_tensor else floats(grid.scales_shape(rows, columns), grid.scale))
        outer, inputs = shared[1] if grid.outer else None, shared[2] if scheme.static else None
        return QuantizedTensor(grid, codes, scales, outer, inputs, shape.bias and floats((rows, 1), shape.bias))

    first, second = floats((2, 3, 1, 1))
    gate, up = (matrix(shape.intermediate, shape.hidden, first) for _ in range(2))
    return Expert(gate if shape.gated else None, up, matrix(shape.hidden, shape.intermediate, second))


def write(target, scheme, shape, tp=1):
    """The experts, the checkpoint's metadata, and the bytes of each tensor."""
    dialect = Native(TARGETS[target], tp)
    scheme = dialect.adapt(scheme, shape)
    codec = dialect.codec(scheme, shape, STORAGES["per-expert" if shape.gated else "per-expert-gateless"])
    experts = [random_expert(scheme, shape, seed) for seed in range(shape.count)]
    types = codec.tensors(BLOCK)
    data = {name: np.full(stored.nbytes, 0xAA, np.uint8) for name, stored in types.items()}
    for index, expert in enumerate(experts):
        for name, offset, piece in codec.encode(BLOCK, index, expert):
            data[name][offset : offset + len(piece)] = piece
    config = json.loads(json.dumps(dialect.describe(Contents({BLOCK: codec}))))
    return experts, Stored({"config.json": config}, types), data


def codec_of(stored):
    return Native().read_layer(stored, BLOCK, STORAGES["per-expert"], None)


def read(stored, data, index):
    return codec_of(stored).decode(BLOCK, index, lambda name, offset, size: data[name][offset : offset + size])


def contents(expert):
    return {
        (name, key): (part.shape, part.dtype, part.tobytes())
        for name, matrix in expert.projections.items()
        for key, part in matrix.parts.items()
    }
