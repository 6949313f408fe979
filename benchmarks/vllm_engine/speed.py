"""Tokens a second in whole vLLM engines: the plug-in on a kernel-ready checkpoint, vLLM's kernels on its conversion.

    python -m benchmarks.vllm_engine.speed WORK

The model has four layers of Qwen3-30B-A3B's size, and runs them twelve times over. They are far larger than L2, so a
step reads as much as 48 layers do. The engines start together, in vLLM's default compiled mode, and are timed in turns.
"""

import argparse
import os
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch
from filelock import FileLock

from benchmarks.process import print_row
from benchmarks.vllm_engine.model import TARGETS, random_model, write_checkpoints

LAYERS, REPEATS, VOCABULARY = 4, 12, 151936
BATCHES, DECODE_PROMPT, DECODE_STEPS = (1, 16, 128), 64, 48
PREFILL_BATCH, PREFILL_PROMPT = 8, 1024
KERNELS, ROUNDS = ("moeq", "vllm"), 3


def start_engine(checkpoint):
    global ENGINE
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM, ModelRegistry
    from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM

    class Repeated(Qwen3MoeForCausalLM):
        def load_weights(self, weights):
            loaded = super().load_weights(weights)
            self.model.layers = torch.nn.ModuleList(list(self.model.layers) * REPEATS)
            self.model.end_layer = len(self.model.layers)
            return loaded

    ModelRegistry.register_model("Qwen3MoeForCausalLM", Repeated)
    ENGINE = LLM(
        str(checkpoint),
        skip_tokenizer_init=True,
        attention_backend="TRITON_ATTN",
        enable_prefix_caching=False,
        max_model_len=2 * PREFILL_PROMPT,
        max_num_seqs=max(BATCHES),
        max_num_batched_tokens=PREFILL_BATCH * PREFILL_PROMPT,
        kv_cache_memory_bytes=2**28,
        gpu_memory_utilization=0.02,
        compilation_config={"cudagraph_capture_sizes": list(BATCHES)},
    )
    speeds()  # compiles what vLLM leaves to the first call


def seconds(batch, prompt_tokens, new_tokens):
    from vllm import SamplingParams

    prompts = torch.randint(VOCABULARY, (batch, prompt_tokens), generator=torch.Generator().manual_seed(0)).tolist()
    greedy = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
    start = time.perf_counter()
    ENGINE.generate([{"prompt_token_ids": prompt} for prompt in prompts], greedy, use_tqdm=False)
    return time.perf_counter() - start


def speeds():
    """Return the tokens a second of decoding at each batch size, less a short run's time, and then of prefill."""
    found = []
    for batch in BATCHES:
        short, long = (seconds(batch, DECODE_PROMPT, 4 + steps) for steps in (0, DECODE_STEPS))
        found.append(batch * DECODE_STEPS / (long - short))
    return [*found, PREFILL_BATCH * PREFILL_PROMPT / seconds(PREFILL_BATCH, PREFILL_PROMPT, 1)]


def main(work):
    random_model(work / "source", LAYERS, VOCABULARY)
    engines, starts = {}, []
    for scheme in TARGETS:
        for kernels, checkpoint in write_checkpoints(work, scheme).items():
            engines[scheme, kernels] = engine = ProcessPoolExecutor(1, get_context("spawn"))
            starts.append(engine.submit(start_engine, checkpoint))
    torch.cuda.empty_cache()
    for start in starts:
        start.result()
    with FileLock(work / "lock"):  # another job on this machine can hold it, to put off the timing
        rounds = [{case: engine.submit(speeds).result() for case, engine in engines.items()} for _ in range(ROUNDS)]

    print(f"{torch.cuda.get_device_name()}: the plug-in's tokens a second over vLLM's, as medians of {ROUNDS}")
    print_row("Scheme", *(f"Batch {batch}" for batch in BATCHES), "Prefill")
    for scheme in TARGETS:
        ours, theirs = (torch.tensor([one[scheme, kernels] for one in rounds]).median(0).values for kernels in KERNELS)
        print_row(scheme, *(f"{a / b:.2f} ({a:.0f} / {b:.0f})" for a, b in zip(ours, theirs, strict=True)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, help="a folder for 25 GB of checkpoints")
    main(parser.parse_args().work)
