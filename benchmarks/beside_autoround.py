"""The KL of granite with its first layers' experts in MXFP4, by nearest rounding, by moeq's GPTQ and by AutoRound.

python -m benchmarks.beside_autoround --text wikitext2-test.txt --calibration wikitext2-valid.txt --work autoround \\
    --peer VENV/bin/python

Both tools get the same tokens and a model cut to those layers. Activations are not rounded.
"""

import argparse
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

from benchmarks.accuracy import MODEL, source_logits
from benchmarks.gptq_cost import first_layers, timed
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import load_experts
from moeq.formats.casts import dequantize
from moeq.formats.schemes import MXFP4, SCHEMES
from moeq.formats.tensor import Expert
from moeq.modeling.layerwise import LayerwiseModel, run_in_pieces
from moeq.modeling.text.tokenizer import load_tokenizer
from moeq.modeling.text.windows import token_windows
from moeq.quantizers.rtn import quantize, quantize_expert
from moeq.verification.whole_model.metrics import standard_error, token_kl

SCHEME = SCHEMES["mxfp4"]


def peers_experts(path, index):
    """The peer's values as codes, which must hold them exactly, or it did not keep to the format."""
    values = {name: load_file(path)[f"{index}.{name}"].float() for name in ("gate", "up", "down")}
    experts = Expert.of({name: quantize(value, MXFP4) for name, value in values.items()})
    if not all(dequantize(experts.projections[name]).equal(value) for name, value in values.items()):
        sys.exit("AutoRound's weights are not MXFP4 values.")
    return experts


@torch.no_grad()
def kl_with(source, experts_by_layer, windows, expected):
    model, kl = LayerwiseModel(source), torch.empty(windows.numel(), dtype=torch.float64)
    with model.start(windows) as run:
        for step in run:
            if weights := experts_by_layer.get(step.layer.index):
                experts = model.packed_experts(step.layer, weights, SCHEME)
                step.output = run_in_pieces(experts, step.x, step.topk_ids, step.topk_weights)
        for chunk in run.logits():
            wanted = torch.from_numpy(expected[chunk.tokens.numpy()])
            kl[chunk.tokens] = token_kl(chunk.values.log_softmax(1), wanted.log_softmax(1))
    return kl


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--calibration", required=True, help="a .txt file")
    parser.add_argument("--calibration-tokens", type=int, default=8192)
    parser.add_argument("--layers", type=int, default=1)
    parser.add_argument("--steps", type=int, default=200, help="AutoRound's steps for each layer; 200 is its default")
    parser.add_argument("--peer", required=True, help="a Python that has auto-round")
    parser.add_argument("--work", type=Path, required=True, help="a folder that keeps what is done, for these flags")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    cut, ours, theirs = (options.work / name for name in ("model", "moeq", "autoround.safetensors"))

    print("| Job | Seconds | CPU seconds | Peak GB |\n|---|--:|--:|--:|", flush=True)
    if not cut.exists():
        first_layers(MODEL, options.layers, cut)
    text = [options.calibration, "--calibration-tokens", options.calibration_tokens]
    quantize_cut = [sys.executable, "-m", "moeq", "quantize", cut, "-o", ours, "--overwrite", "--device", "cpu"]
    timed("moeq, GPTQ", [*quantize_cut, "--scheme", "mxfp4", "--calibration", *text])
    if not theirs.exists():
        script = Path(__file__).with_name("autoround_peer.py")
        timed("AutoRound", [options.peer, script, cut, theirs, options.calibration, text[-1], options.steps])

    source, calibrated, layers = Checkpoint.open(MODEL), Checkpoint.open(ours), range(options.layers)
    windows = token_windows(options.text, load_tokenizer(source), options.tokens)
    expected = source_logits(source, windows, options.work / f"{options.text.name}.{options.tokens}.npy", "cpu")
    methods = {
        "nearest": lambda index: quantize_expert(load_experts(source, source.layer(index)), SCHEME),
        "moeq, GPTQ": lambda index: load_experts(calibrated, calibrated.layer(index)),
        "AutoRound": lambda index: peers_experts(theirs, index),
    }
    print("\n| Method | KL | In each window |\n|---|--:|---|")
    for name, experts_of in methods.items():
        kl = kl_with(source, {index: experts_of(index) for index in layers}, windows, expected)
        by_window = " ".join(f"{one:.4f}" for one in kl.view(len(windows), -1).mean(1))
        print(f"| {name} | {kl.mean():.5f} ± {standard_error(kl):.5f} | {by_window} |", flush=True)


if __name__ == "__main__":
    main()
