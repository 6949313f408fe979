"""Without a GPU, Triton's interpreter runs the kernels. It must be on before they are imported."""

import os
from functools import cache
from importlib.util import find_spec

import torch

if not find_spec("triton"):
    collect_ignore = ["kernels"]
elif not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    import triton
    import triton.language as tl
    from triton.runtime import interpreter

    def call_from_kernel(function, *args, **options):
        if tl.core.is_builtin(tl.core.reshape):  # Triton patches itself anew for each call, which doubles the time
            interpreter._patch_lang(tl.standard.cdiv.fn)
        return interpreted(function.fn).rewrite()(*args, **options)

    interpreted = cache(interpreter.InterpretedFunction)
    # If another test has imported Triton already, its own functions, such as tl.sum, were made for the compiler.
    triton.JITFunction.__call__ = interpreter.InterpretedFunction.__call__ = call_from_kernel
