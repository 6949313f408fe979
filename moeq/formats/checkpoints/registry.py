"""The table of checkpoint formats, by the name that `--format` takes."""

from moeq.formats.checkpoints.base import CheckpointFormat
from moeq.formats.checkpoints.compressed_tensors import CompressedTensors
from moeq.formats.checkpoints.fastdeploy import FastDeploy
from moeq.formats.checkpoints.fp8 import DeepSeekV4, Fp8
from moeq.formats.checkpoints.gpt_oss import GptOss
from moeq.formats.checkpoints.gptq_awq import Awq, Gptq
from moeq.formats.checkpoints.metadata import CheckpointMetadata
from moeq.formats.checkpoints.modelopt import ModelOpt
from moeq.formats.checkpoints.modelslim import ModelSlim
from moeq.formats.checkpoints.native import Native
from moeq.formats.checkpoints.plain import Plain, Undeclared
from moeq.formats.checkpoints.quark import Quark
from moeq.formats.checkpoints.quark_gpt_oss import QuarkGptOss
from moeq.formats.checkpoints.w4afp8 import W4AFp8

UNQUANTIZED = Plain()
UNDECLARED = Undeclared()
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
        FastDeploy(),
        Native(),
        UNQUANTIZED,
    )
}
"""Every format that moeq writes, by its name."""
READ_FORMATS = {format.name: format for format in (Gptq(), Awq(), *FORMATS.values(), UNDECLARED)}
"""Every format that an opened checkpoint may be in, in the order in which they are asked whether they recognise it."""
STANDARD = (FORMATS["fp8"], FORMATS["compressed-tensors"])
"""The formats that may be written without a flag that asks for them, since no vendor owns them."""
QUANT_CONFIG_FILES = tuple(name for format in READ_FORMATS.values() for name in format.quant_config_files)
"""The names of the JSON files in which formats declare their quantization, beside config.json."""


def format_of(metadata: CheckpointMetadata) -> CheckpointFormat:
    """Return the format that a checkpoint declares. An unknown declaration counts as none, so the tensors decide."""
    return next((format for format in READ_FORMATS.values() if format.recognises(metadata)), UNQUANTIZED)
