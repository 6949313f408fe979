"""Every dialect, by the name that `--format` takes."""

from moeq.errors import MoeqError
from moeq.formats.checkpoints.base import Dialect, Stored
from moeq.formats.checkpoints.compressed_tensors import CompressedTensors
from moeq.formats.checkpoints.fp8 import DeepSeekV4, Fp8
from moeq.formats.checkpoints.gpt_oss import GptOss
from moeq.formats.checkpoints.modelopt import ModelOpt
from moeq.formats.checkpoints.modelslim import ModelSlim
from moeq.formats.checkpoints.native import Native
from moeq.formats.checkpoints.quark import Quark
from moeq.formats.checkpoints.w4afp8 import W4AFp8

UNQUANTIZED = Dialect()
DIALECTS: dict[str, Dialect] = {
    dialect.name: dialect
    for dialect in (
        GptOss(),
        DeepSeekV4(),
        Fp8(),
        CompressedTensors(),
        ModelOpt(),
        Quark(),
        ModelSlim(),
        W4AFp8(),
        Native(),
        UNQUANTIZED,
    )
}
"""The first that recognises a checkpoint reads it."""
STANDARD = (DIALECTS["fp8"], DIALECTS["compressed-tensors"])
"""Those that no flag need ask for, as no vendor owns them."""
SIDE_FILES = tuple(name for dialect in DIALECTS.values() for name in dialect.side_files)


def dialect_of(stored: Stored) -> Dialect:
    for dialect in DIALECTS.values():
        if dialect.recognises(stored):
            return dialect
    raise MoeqError(
        f"config.json has quant_method {stored.quantization.get('quant_method')!r}, which moeq cannot read. "
        "Start from the unquantized model."
    )
