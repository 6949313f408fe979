"""Size, KL and top-1 agreement for every scheme and method, as a Markdown table.

    python benchmarks/accuracy.py --text wikitext2-test.txt --calibration wikitext2-valid.txt --work accuracy

Each row's checkpoint is written by `moeq.quantize`, read back, and run through FusedMoE. The checkpoints, the source's
logits and each finished row are kept in the work folder, so the same command goes on where it stopped.
"""

import argparse
import json
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import moeq
from moeq.checkpoint.reader import Checkpoint
from moeq.formats.schemes import SCHEMES
from moeq.modeling.layerwise import LayerwiseModel, run_in_pieces
from moeq.modeling.text.tokenizer import load_tokenizer
from moeq.modeling.text.windows import token_windows
from moeq.pipeline.served_schemes import SMOOTHED_BY_DEFAULT
from moeq.verification.whole_model.metrics import standard_error, token_kl

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUANTIZED = [scheme for scheme in SCHEMES.values() if scheme.quantized]


class Row(NamedTuple):
    scheme: str
    method: str
    bits: float | None = None
    smooth: bool | None = None

    @classmethod
    def parse(cls, name):
        scheme, method, *rest = name.split(",")
        bits = next((float(word) for word in rest if word not in SMOOTH_FLAGS), None)
        return cls(scheme, method, bits, next((SMOOTH_FLAGS[word] for word in rest if word in SMOOTH_FLAGS), None))

    @property
    def flags(self):
        smooth = [f"--{word}" for word, value in SMOOTH_FLAGS.items() if value == self.smooth]
        return [f"--bits {self.bits:g}", *smooth] if self.bits else smooth

    def __str__(self):
        return ",".join([self.scheme, self.method, *(flag.split()[-1].removeprefix("--") for flag in self.flags)])


SMOOTH_FLAGS = {"smooth": True, "no-smooth": False}
ROWS = [Row(scheme.name, method) for scheme in QUANTIZED for method in ("nearest", "gptq")]


def logits(checkpoint, windows, device, scheme=None):
    """`scheme` says how to round the activations."""
    model = LayerwiseModel(checkpoint, device)
    with torch.no_grad(), model.start(windows) as run:
        for step in run:
            step.output = run_in_pieces(
                model.packed_experts(step.layer, scheme=scheme), step.x, step.topk_ids, step.topk_weights
            )
        yield from run.logits()


def source_logits(source, windows, path, device):
    """[tokens, vocabulary], mapped from `path`."""
    if not path.exists():
        values = None
        for chunk in logits(source, windows, device):
            if values is None:
                shape = windows.numel(), chunk.values.shape[1]
                values = np.lib.format.open_memmap(path.with_suffix(".part"), "w+", np.float32, shape)
            values[chunk.tokens.cpu()] = chunk.values.cpu()
        values.flush()
        path.with_suffix(".part").rename(path)
    return np.load(path, mmap_mode="r")


def written(row, options):
    """Rounding does not depend on the activations, so unsmoothed schemes with one weight grid share a checkpoint."""
    is_smoothed = row.method != "nearest" and row.scheme in SMOOTHED_BY_DEFAULT if row.smooth is None else row.smooth
    if not row.bits and not is_smoothed:
        alike = [scheme for scheme in QUANTIZED if scheme.weights == SCHEMES[row.scheme].weights]
        row = row._replace(scheme=max(alike, key=lambda scheme: scheme.static).name, smooth=False)
    folder = options.work / str(row)
    if not folder.exists():
        flags = row._asdict()
        if SCHEMES[row.scheme].static or row.method != "nearest" or row.smooth or row.bits:
            flags |= {"calibration": options.calibration, "calibration_tokens": options.calibration_tokens}
        moeq.quantize(options.model, folder, device=options.device, **flags)
    return folder


def size(row, folder, options):
    """Of what `quantize` writes for the row's own scheme, whose format may differ from the shared checkpoint's."""
    if row.bits:
        sizes = moeq.inspect(folder)
        return {"bits": sizes["bits_per_weight"], "bytes": sizes["bytes"]}
    plan = moeq.quantize(options.model, options.work / "planned", scheme=row.scheme, dry_run=True)
    return {"bits": plan["bits_per_weight"], "bytes": plan["output_bytes"]}


def measure(row, windows, expected, options):
    folder = written(row, options)
    kl, agreed = torch.empty(windows.numel(), dtype=torch.float64), 0
    for chunk in logits(Checkpoint.open(folder), windows, options.device, None if row.bits else SCHEMES[row.scheme]):
        for values, tokens in zip(chunk.values.cpu().split(8), chunk.tokens.cpu().split(8), strict=True):
            wanted = torch.from_numpy(expected[tokens.numpy()])
            kl[tokens] = token_kl(values.log_softmax(1), wanted.log_softmax(1))
            agreed += int((values.max(1).indices == wanted.max(1).indices).sum())
    figures = size(row, folder, options) | {"kl_by_window": kl.view(len(windows), -1).mean(1).tolist()}
    if SCHEMES[row.scheme].weights.element.bits > 4:
        shutil.rmtree(folder)
    return figures | {"kl": float(kl.mean()), "error": standard_error(kl), "top1": agreed / len(kl)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--calibration", default="default")
    parser.add_argument("--calibration-tokens", type=int, default=8192)
    parser.add_argument("--work", type=Path, required=True, help="a folder for this model and calibration alone")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("rows", nargs="*", metavar="SCHEME,METHOD[,BITS][,[no-]smooth]", help="measure only these")
    options = parser.parse_args()
    results = options.work / f"{options.text.name}.{options.tokens}"
    results.mkdir(parents=True, exist_ok=True)

    source = Checkpoint.open(options.model)
    windows = token_windows(options.text, load_tokenizer(source), options.tokens)
    expected = source_logits(source, windows, results / "source.npy", options.device)
    print("| Scheme | Method | Bits | GB | KL | Worst window | Top-1 |\n|---|---|--:|--:|--:|--:|--:|")
    for row in list(map(Row.parse, options.rows)) or ROWS:
        if not (path := results / f"{row}.json").exists():
            path.write_text(json.dumps(measure(row, windows, expected, options)))
        found = json.loads(path.read_text())
        name = " ".join([row.scheme, *row.flags])
        sizes, kl = f"{found['bits']:.2f} | {found['bytes'] / 1e9:.2f}", f"{found['kl']:.4f} ± {found['error']:.4f}"
        worst = max(found["kl_by_window"])
        print(f"| `{name}` | {row.method} | {sizes} | {kl} | {worst:.3f} | {found['top1']:.1%} |", flush=True)


if __name__ == "__main__":
    main()
