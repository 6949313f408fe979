"""Granite's speed on the CPU through `moeq.hf`, beside stock transformers on the bf16 source.

python -m benchmarks.cpu_decode [--schemes mxfp4 fp8-block] [--repeats 5]
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from transformers import AutoModelForCausalLM

import moeq
import moeq.hf
from benchmarks.conversion import GRANITE
from benchmarks.process import print_row

PROMPT_TOKENS, NEW_TOKENS = 256, 32


@torch.inference_mode()
def tokens_a_second(model: torch.nn.Module, prompt: torch.Tensor) -> tuple[float, float]:
    """Return the speeds of reading the prompt and of greedy decoding after it."""
    began = time.perf_counter()
    out = model(prompt, logits_to_keep=1)
    read = time.perf_counter()
    for _ in range(NEW_TOKENS):
        out = model(out.logits[:, -1:].argmax(-1), cache=out.cache)
    return PROMPT_TOKENS / (read - began), NEW_TOKENS / (time.perf_counter() - read)


def main(options: argparse.Namespace, scratch: Path) -> None:
    models = {"stock bf16": AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.bfloat16)}
    for scheme in options.schemes:
        moeq.quantize(GRANITE, scratch / scheme, scheme=scheme)
        models[scheme] = AutoModelForCausalLM.from_pretrained(scratch / scheme)
    prompt = torch.randint(1000, 30000, (1, PROMPT_TOKENS), generator=torch.Generator().manual_seed(0))
    rounds = [[tokens_a_second(model, prompt) for model in models.values()] for _ in range(1 + options.repeats)]
    speeds = [[median(column) for column in zip(*runs, strict=True)] for runs in zip(*rounds[1:], strict=True)]
    print_row("Model", "Prefill, tokens/s", "Over stock", "Decode, tokens/s", "Over stock")
    for name, (prefill, decode) in zip(models, speeds, strict=True):
        print_row(name, prefill, prefill / speeds[0][0], decode, decode / speeds[0][1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schemes", nargs="+", default=["mxfp4", "w4a16", "fp8-block"])
    parser.add_argument("--repeats", type=int, default=5)
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), Path(folder))
