"""The switch that makes Triton's interpreter run the kernels where there is no GPU."""

import os
from functools import cache

import torch


@cache
def interpret_without_a_gpu():
    """Turn the interpreter on for the whole process, unless there is a GPU. Call this before importing a kernel."""
    if torch.cuda.is_available():
        return
    os.environ["TRITON_INTERPRET"] = "1"
    import triton
    import triton.language as tl
    from triton.runtime import interpreter

    interpreted = cache(interpreter.InterpretedFunction)

    def call_from_kernel(function, *args, **options):
        if tl.core.is_builtin(tl.core.reshape):  # Triton patches itself anew for each call, which doubles the time
            interpreter._patch_lang(tl.standard.cdiv.fn)
        return interpreted(function.fn).rewrite()(*args, **options)

    # If another test has imported Triton already, its own functions, such as tl.sum, were made for the compiler.
    triton.JITFunction.__call__ = interpreter.InterpretedFunction.__call__ = call_from_kernel
