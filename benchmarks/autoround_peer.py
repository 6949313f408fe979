"""AutoRound's MXFP4 weights for a model's experts, with its default settings. `beside_autoround.py` runs it.

python benchmarks/autoround_peer.py MODEL OUT.safetensors TEXT TOKENS STEPS

It saves the values that the codes stand for, as [experts, outputs, inputs] under `LAYER.gate`, `.up` and `.down`.
"""

import sys
from pathlib import Path

import torch
from auto_round import AutoRound
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOW = 512

folder, output, text, tokens, steps = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(folder)
windows = torch.tensor(tokenizer(Path(text).read_text())["input_ids"][: int(tokens)]).view(-1, 1, WINDOW)
model, _ = AutoRound(
    AutoModelForCausalLM.from_pretrained(folder),
    tokenizer,
    scheme="MXFP4",
    act_bits=16,
    ignore_layers="self_attn,router,lm_head",
    dataset=list(windows),
    nsamples=len(windows),
    seqlen=WINDOW,
    iters=int(steps),
    device_map="cpu",
).quantize()

weights, matrices = model.state_dict(), {}
for index in range(model.config.num_hidden_layers):
    for name in ("gate", "up", "down"):
        keys = (
            f"model.layers.{index}.block_sparse_moe.experts.{expert}.{name}_proj.weight"
            for expert in range(model.config.num_local_experts)
        )
        matrices[f"{index}.{name}"] = torch.stack([weights[key] for key in keys])
save_file(matrices, output)
