"""`moeq verify`: the checks of a written checkpoint, its verdict and its report.

`verify.py` is the way in, `arithmetic.py` chooses whose rounding is measured, and `checks.py` runs these in order:

    structure/     shapes, copied tensors, side files and stored values
    layers/        each expert's weights, and its output on random tokens, against the limits in `bounds.py`
    declaration/   the quantization config, as each engine reads it
    parallel/      each layer on several ranks, for --tp and --ep
    whole_model/   both models on real text, unless --quick
"""
