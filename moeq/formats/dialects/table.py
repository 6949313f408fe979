"""Every dialect, by the name that `--format` takes."""

from moeq.errors import MoeqError
from moeq.formats.dialects.base import Dialect, Stored
from moeq.formats.dialects.compressed_tensors import CompressedTensors
from moeq.formats.dialects.fp8 import Fp8
from moeq.formats.dialects.native import Native

UNQUANTIZED = Dialect()
DIALECTS: dict[str, Dialect] = {
    dialect.name: dialect for dialect in (CompressedTensors(), Fp8(), Native(), UNQUANTIZED)
}
SIDE_FILES = tuple(name for dialect in DIALECTS.values() for name in dialect.side_files)


def dialect_of(stored: Stored) -> Dialect:
    for dialect in DIALECTS.values():
        if dialect.recognises(stored):
            return dialect
    raise MoeqError(
        f"config.json has quant_method {stored.quantization.get('quant_method')!r}, which moeq cannot read. "
        "Start from the unquantized model."
    )
