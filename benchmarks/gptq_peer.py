"""llm-compressor's GPTQ of a model's experts to MXFP4, with its default settings. `gptq_cost.py` runs it.

python benchmarks/gptq_peer.py MODEL OUT TEXT TOKENS
"""

import sys
from pathlib import Path

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modeling.moe.linearize import load_quantizable_moe
from llmcompressor.modifiers.quantization import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOW = 512

folder, output, text, tokens = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(folder)
windows = torch.tensor(tokenizer(Path(text).read_text())["input_ids"][: int(tokens)]).view(-1, WINDOW)
with load_quantizable_moe():  # float32, as in moeq: most CPUs have no bf16 arithmetic
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
oneshot(
    model=model,
    processor=tokenizer,
    recipe=GPTQModifier(targets=[r"re:.*\.experts\.\d+\.\w+_proj$"], scheme="MXFP4A16"),
    dataset=Dataset.from_dict({"input_ids": windows.tolist(), "attention_mask": torch.ones_like(windows).tolist()}),
    num_calibration_samples=len(windows),
    max_seq_length=WINDOW,
)
model.save_pretrained(output, save_compressed=True)
