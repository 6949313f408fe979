"""llm-compressor's side of conversion.py. It runs in the Python that has llmcompressor.

python conversion_peer.py split SOURCE OUT | quantize SOURCE OUT SCHEME
"""

import os
import shutil
import sys
from pathlib import Path


def split(source: str, output: str) -> None:
    """model_free_ptq passes over granite's stacked experts, so it is given a copy with one tensor for each."""
    from safetensors.torch import load_file, save_file

    tensors = load_file(Path(source, "model.safetensors"))
    for name in [name for name, tensor in tensors.items() if tensor.dim() == 3]:
        block, kind, _ = name.rsplit(".", 2)
        projections = ("gate_proj", "up_proj") if kind == "input_linear" else ("down_proj",)
        for index, expert in enumerate(tensors.pop(name)):
            for projection, matrix in zip(projections, expert.chunk(len(projections)), strict=True):
                tensors[f"{block}.experts.{index}.{projection}.weight"] = matrix.clone()
    Path(output).mkdir()
    shutil.copy(Path(source, "config.json"), output)
    save_file(tensors, Path(output, "model.safetensors"))


def quantize(source: str, output: str, scheme: str) -> None:
    from llmcompressor import model_free_ptq

    ignore = [r"re:(?!.*\.experts\.)"]
    model_free_ptq(source, output, scheme=scheme, ignore=ignore, max_workers=os.cpu_count(), device="cpu")


if __name__ == "__main__":
    {"split": split, "quantize": quantize}[sys.argv[1]](*sys.argv[2:])
