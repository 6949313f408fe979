"""What ATOM, AMD's serving engine, loads."""

from moeq.engines.chips import AMD, MI355
from moeq.engines.engine import Engine
from moeq.engines.support.shorthand import EITHER, OWN_FORMATS, STATIC, fp8_block_rows, rows

ATOM = Engine(
    name="atom",
    version="ffdf3bb5d",
    command="python -m atom.entrypoints.openai_server --model {model} -tp {tp}",
    rows=[
        *rows("bf16", "plain", AMD),
        *rows("fp8-tensor", "quark", AMD, static=EITHER),
        *rows("fp8-channel", "quark", AMD),
        *fp8_block_rows("fp8", AMD),
        *fp8_block_rows("quark", AMD),
        *rows("mxfp4", "mxfp4", MI355),
        *rows("mxfp4", "quark", MI355, note="its kernel chooses the activations' type"),
        *rows("mxfp4-a4", "quark", MI355),
        *rows("mxfp4-a8", "quark", MI355, static=STATIC),
    ],
    mixed_formats=("quark",),
    partial_formats=("quark",),
    formats_by_model_type=OWN_FORMATS,
)
