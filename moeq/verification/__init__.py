"""`moeq verify`: the checks of a written checkpoint, its verdict and its report.

`verify.py` is the way in, `source.py` finds what to compare with, `arithmetic.py` chooses whose rounding is measured,
and `checks.py` runs the rest in order. First `quick_checks.py`:

    structure/     shapes, copied tensors, side files and stored values
    transforms/    how another tool smoothed or rotated the weights
    layers/        each expert's weights, and its output on random tokens, against the limits in `bounds.py`
    declaration/   the quantization config, as each engine reads it

Then:

    parallel/      each layer on several ranks, for --tp and --ep
    whole_model/   the models on real text, unless --quick; `text_checks.py` and `gates.py` judge the figures
"""
