"""The module whose import makes transformers' `from_pretrained` load every checkpoint that moeq writes.

Registering a quantization method is not enough: most outputs name a standard one, for the engines' sake, and
transformers would misread some of those, so their config makes it raise. Hence `from_pretrained` is wrapped, and
passes on whatever moeq did not write.

`python -m moeq.hf MODULE ...` runs another program, such as `lm_eval`, with this import made.
"""

import runpy
import sys
from importlib.util import find_spec

from transformers import AutoConfig, PreTrainedModel
from transformers.quantizers import AutoQuantizationConfig

from moeq.integrations import from_pretrained as _wrappers

__all__: list[str] = []

PreTrainedModel.from_pretrained = classmethod(_wrappers.from_pretrained)
AutoConfig.from_pretrained = classmethod(_wrappers.auto_config)
AutoQuantizationConfig.from_dict = classmethod(_wrappers.parse_quantization)

if __name__ == "__main__":
    sys.argv = sys.argv[1:]
    if not sys.argv or not find_spec(sys.argv[0].partition(".")[0]):
        sys.exit("Name an installed module to run, as in `python -m moeq.hf lm_eval --help`.")
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
