"""One vLLM engine in a process of its own: its logits, and the kernels of moeq's that it compiled."""

import os
import sys

import torch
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


def compiled_kernels():
    """How many of moeq's Triton kernels this process has compiled or loaded."""
    launch = sys.modules.get("moeq.runtime.backends.triton.launch")
    kernels = [kernel for kernel in vars(launch).values() if hasattr(kernel, "device_caches")] if launch else []
    return sum(len(cache[0]) for kernel in kernels for cache in kernel.device_caches.values())


def main(checkpoint, mode, result):
    """Write `result` with the engine's figures."""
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
    greedy = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True, detokenize=False)
    for batch in range(1, 17):
        llm.generate([{"prompt_token_ids": prompt[:64]} for prompt in PROMPTS[:batch]], greedy, use_tqdm=False)
    late = compiled_kernels() - warmed_up
    torch.save({"tokens": tokens, "logits": logits, "kernels": (warmed_up, late)}, result)


if __name__ == "__main__":
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    main(*sys.argv[1:])
