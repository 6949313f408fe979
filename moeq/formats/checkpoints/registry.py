"""The table of checkpoint formats, by the name that `--format` takes."""

from moeq.errors import MoeqError
from moeq.formats.checkpoints.base import CheckpointFormat
from moeq.formats.checkpoints.compressed_tensors import CompressedTensors
from moeq.formats.checkpoints.fp8 import DeepSeekV4, Fp8
from moeq.formats.checkpoints.gpt_oss import GptOss
from moeq.formats.checkpoints.metadata import CheckpointMetadata
from moeq.formats.checkpoints.modelopt import ModelOpt
from moeq.formats.checkpoints.modelslim import ModelSlim
from moeq.formats.checkpoints.native import Native
from moeq.formats.checkpoints.plain import Plain
from moeq.formats.checkpoints.quark import Quark
from moeq.formats.checkpoints.quark_gpt_oss import QuarkGptOss
from moeq.formats.checkpoints.w4afp8 import W4AFp8

UNQUANTIZED = Plain()
FORMATS: dict[str, CheckpointFormat] = {
    format.name: format
    for format in (
        GptOss(),
        DeepSeekV4(),
        Fp8(),
        CompressedTensors(),
        ModelOpt(),
        QuarkGptOss(),
        Quark(),
        ModelSlim(),
        W4AFp8(),
        Native(),
        UNQUANTIZED,
    )
}
"""Every format by its name, in the order in which they are asked whether they recognise a checkpoint."""
STANDARD = (FORMATS["fp8"], FORMATS["compressed-tensors"])
"""The formats that may be written without a flag that asks for them, since no vendor owns them."""
QUANT_CONFIG_FILES = tuple(name for format in FORMATS.values() for name in format.quant_config_files)
"""The names of the JSON files in which formats declare their quantization, beside config.json."""


def format_of(metadata: CheckpointMetadata) -> CheckpointFormat:
    """Return the format that a checkpoint is in."""
    for format in FORMATS.values():
        if format.recognises(metadata):
            return format
    raise MoeqError(
        f"config.json has quant_method {metadata.quantization.get('quant_method')!r}, which moeq cannot read. "
        "Start from the unquantized model."
    )
