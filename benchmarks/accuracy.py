"""Size, KL and top-1 agreement for every scheme and method, as a Markdown table.

    python benchmarks/accuracy.py --text wikitext2-test.txt --calibration wikitext2-valid.txt --work /tmp/accuracy

Each row's checkpoint is written by `moeq.quantize`, read back, and run through FusedMoE. The source's logits and each
finished row are kept in the work folder, so the same command goes on where it stopped.
"""

import argparse
import json
import shutil
import time
from pathlib import Path

import numpy as np
import torch

import moeq
from moeq.checkpoint.reader import Checkpoint
from moeq.formats.schemes import SCHEMES
from moeq.model.layerwise import LayerwiseModel, run_in_pieces
from moeq.model.text import token_windows
from moeq.model.tokenizer import load_tokenizer
from moeq.verification.whole import standard_error, token_kl

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUANTIZED = [scheme for scheme in SCHEMES.values() if scheme.quantized]
ROWS = [
    (scheme.name, method)
    for scheme in QUANTIZED
    for method in (("nearest", "search", "gptq") if scheme.weights.element.bits == 4 else ("nearest",))
]


def logits(checkpoint, windows, device, scheme=None):
    """`scheme` says how to round the activations."""
    model = LayerwiseModel(checkpoint, device)
    with torch.no_grad(), model.start(windows) as run:
        for step in run:
            step.output = run_in_pieces(model.experts(step.layer, scheme=scheme), step.x, step.ids, step.weights)
        yield from run.logits()


def source_logits(source, windows, options):
    """[tokens, vocabulary], mapped from the work folder."""
    path = options.work / "source.npy"
    if not path.exists():
        values = None
        for chunk in logits(source, windows, options.device):
            if values is None:
                shape = windows.numel(), chunk.values.shape[1]
                values = np.lib.format.open_memmap(path.with_suffix(".part"), "w+", np.float32, shape)
            values[chunk.tokens.cpu()] = chunk.values.cpu()
        values.flush()
        path.with_suffix(".part").rename(path)
    return np.load(path, mmap_mode="r")


def written(name, method, options):
    """Calibration never rounds activations, so the schemes with one weight grid can share one checkpoint."""
    alike = [scheme for scheme in QUANTIZED if scheme.weights == SCHEMES[name].weights]
    scheme = max(alike, key=lambda scheme: scheme.static)
    folder = options.work / f"{scheme.name}.{method}"
    if not folder.exists():
        text = {"calibration": options.calibration, "calibration_tokens": options.calibration_tokens}
        text = text if scheme.static or method != "nearest" else {}
        moeq.quantize(options.model, folder, scheme=scheme.name, method=method, device=options.device, **text)
    return folder


def measure(name, method, windows, expected, options):
    folder = written(name, method, options)
    kl, agreed = torch.empty(windows.numel(), dtype=torch.float64), 0
    for chunk in logits(Checkpoint.open(folder), windows, options.device, SCHEMES[name]):
        for values, tokens in zip(chunk.values.cpu().split(8), chunk.tokens.cpu().split(8), strict=True):
            wanted = torch.from_numpy(expected[tokens.numpy()])
            kl[tokens] = token_kl(values.log_softmax(1), wanted.log_softmax(1))
            agreed += int((values.max(1).indices == wanted.max(1).indices).sum())
    sizes = moeq.inspect(folder)
    if SCHEMES[name].weights.element.bits > 4:
        shutil.rmtree(folder)
    figures = {"kl": float(kl.mean()), "error": standard_error(kl), "top1": agreed / len(kl)}
    by_window = kl.view(len(windows), -1).mean(1).tolist()
    return figures | {"bits": sizes["bits_per_weight"], "bytes": sizes["bytes"], "kl_by_window": by_window}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--text", required=True)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--calibration", default="default")
    parser.add_argument("--calibration-tokens", type=int, default=8192)
    parser.add_argument("--work", type=Path, required=True, help="a folder for this model and these texts alone")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("rows", nargs="*", metavar="SCHEME.METHOD", help="measure only these")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)

    source = Checkpoint.open(options.model)
    windows = token_windows(options.text, load_tokenizer(source), options.tokens)
    expected = source_logits(source, windows, options)
    print("| Scheme | Method | Bits | GB | KL | Top-1 |\n|---|---|--:|--:|--:|--:|")
    for name, method in [row.split(".") for row in options.rows] or ROWS:
        path = options.work / f"{name}.{method}.json"
        if not path.exists():
            began = time.process_time()
            figures = measure(name, method, windows, expected, options)
            path.write_text(json.dumps(figures | {"cpu_seconds": round(time.process_time() - began)}))
        row = json.loads(path.read_text())
        size, kl = f"{row['bits']:.2f} | {row['bytes'] / 1e9:.2f}", f"{row['kl']:.4f} ± {row['error']:.4f}"
        print(f"| `{name}` | {method} | {size} | {kl} | {row['top1']:.1%} |", flush=True)


if __name__ == "__main__":
    main()
