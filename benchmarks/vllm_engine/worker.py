"""One vLLM engine in a process of its own: its logits, and then its speed while the other engines wait."""

import os
import statistics
import sys
import time
from pathlib import Path

import torch
from filelock import FileLock
from vllm import LLM, SamplingParams

from benchmarks.vllm_engine.logits import served_logits

CAPTURED = {"cudagraph_capture_sizes": [1, 16]}
MODES = {
    "eager": {"enforce_eager": True},
    "graphs": {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", **CAPTURED}},
    "compiled": {"compilation_config": CAPTURED},
}
PROMPT_TOKENS, NEW_TOKENS = 448, 64
PROMPTS = torch.randint(32000, (16, PROMPT_TOKENS), generator=torch.Generator().manual_seed(0)).tolist()


def seconds(llm, batch, new_tokens):
    greedy = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
    start = time.perf_counter()
    llm.generate([{"prompt_token_ids": prompt[:64]} for prompt in PROMPTS[:batch]], greedy, use_tqdm=False)
    return time.perf_counter() - start


def tokens_per_second(llm, batch):
    """The median of three, over 128 decode steps."""
    return statistics.median(128 * batch / (seconds(llm, batch, 136) - seconds(llm, batch, 8)) for _ in range(3))


def compiled_kernels():
    """How many of moeq's Triton kernels this process has compiled or loaded."""
    launch = sys.modules.get("moeq.runtime.backends.triton.launch")
    kernels = [kernel for kernel in vars(launch).values() if hasattr(kernel, "device_caches")] if launch else []
    return sum(len(cache[0]) for kernel in kernels for cache in kernel.device_caches.values())


def main(checkpoint, mode, result, engines):
    """Write `result` with the engine's figures. Timing starts once all `engines` have made theirs."""
    llm = LLM(
        checkpoint,
        skip_tokenizer_init=True,
        attention_backend="TRITON_ATTN",
        enable_prefix_caching=False,
        max_model_len=1024,
        max_num_seqs=16,
        max_num_batched_tokens=1024,
        kv_cache_memory_bytes=2**28,
        gpu_memory_utilization=0.02,
        **MODES[mode],
    )
    warmed_up = compiled_kernels()
    tokens, logits = served_logits(llm, PROMPTS[0], NEW_TOKENS)
    for batch in range(1, 17):
        seconds(llm, batch, 2)
    result.touch()
    while len(list(result.parent.glob("*.pt"))) < engines:
        time.sleep(0.2)
    with FileLock(result.parent / "lock"):
        speeds = {batch: tokens_per_second(llm, batch) for batch in (1, 16)}
    late = compiled_kernels() - warmed_up
    torch.save({"tokens": tokens, "logits": logits, "speeds": speeds, "kernels": (warmed_up, late)}, result)


if __name__ == "__main__":
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    checkpoint, mode, result, engines = sys.argv[1:]
    try:
        main(checkpoint, mode, Path(result), int(engines))
    finally:
        Path(result).touch()  # so that the others do not wait for an engine that failed
