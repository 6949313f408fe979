"""The pool fills Triton's cache with no GPU, and outlives a compiler that fails or dies."""

import os
import subprocess
import sys

SCRIPT = """if True:
    import os
    from dataclasses import replace
    from types import SimpleNamespace

    from triton.backends.compiler import GPUTarget

    from moeq.runtime.backends.triton import support
    from moeq.runtime.backends.triton.tiles import KernelConfig, TileConfig
    from moeq.runtime.device_caps import H100
    from moeq.tuning.compile_pool import AbsentGpu, CompilePool
    from moeq.tuning.sample import Traffic
    from moeq.tuning.trial import Trial
    from tests.support.kernel_cases import Shape, experts_of

    support.device_caps = lambda device: H100
    trial = Trial(experts_of(Shape("tiny", 2, 1, 64, 64)), Traffic(1, 2), 1, timer=None)
    tile = TileConfig(16, 64, 64, USE_TMA=True)
    good, bad = (KernelConfig(one, one, sort=False) for one in (tile, replace(tile, BLOCK_K=48, USE_TMA=False)))
    calls = [SimpleNamespace(run=os.abort), trial.outline(bad, 1), trial.outline(good, 1)]
    with CompilePool(AbsentGpu(GPUTarget("cuda", 90, warp_size=32))) as pool:
        print([job.result() for job in list(map(pool.submit, calls))])
"""


def test_only_the_call_that_compiles_is_said_to(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "MOEQ_THREADS": "2"}
    command = ["sh", "-c", 'ulimit -c 0; exec "$@"', "sh", sys.executable, "-c", SCRIPT]
    printed = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert printed.stdout == "[False, False, True]\n", printed.stderr
    assert sorted(path.stem for path in tmp_path.glob("*/*.cubin")) == ["combine", "grouped_matmul", "grouped_matmul"]
