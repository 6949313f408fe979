"""Time and peak memory of GPTQ to MXFP4 as a whole process, beside llm-compressor's, and of the full verify.

python benchmarks/gptq_cost.py --calibration wikitext2-valid.txt --verify
python benchmarks/gptq_cost.py --calibration wikitext2-valid.txt --layers 3 --peer VENV/bin/python
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from moeq.checkpoint.layers import LAYER_NUMBER
from moeq.checkpoint.reader import Checkpoint

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def first_layers(model, count, folder):
    """A copy of `model` that ends after `count` decoder layers."""
    from safetensors.torch import save_file

    from moeq.checkpoint.to_torch import load_tensor

    source = Checkpoint.open(model)
    folder.mkdir()
    for name in source.side_files.sizes:
        if "/" not in name:
            shutil.copyfile(source.folder / name, folder / name)
    (folder / "config.json").write_text(json.dumps(source.config | {"num_hidden_layers": count}))
    kept = [name for name in source.tensors if not (number := LAYER_NUMBER.search(name)) or int(number[1]) < count]
    save_file({name: load_tensor(source, name) for name in kept}, folder / "model.safetensors", {"format": "pt"})
    return folder


def timed(label, command):
    began = time.monotonic()
    process = subprocess.Popen([str(word) for word in command], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.monotonic() - began
    if status:
        sys.exit(f"{label} failed.")
    cpu, peak = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9
    print(f"| {label} | {seconds:.0f} | {cpu:.0f} | {peak:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--calibration", required=True, help="a .txt file")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--scheme", default="mxfp4", help="moeq's scheme; the peer's is always MXFP4 weights")
    parser.add_argument("--baseline", type=Path, help="a folder that holds another commit's moeq package, to time too")
    parser.add_argument("--layers", type=int, help="cut the model to its first layers, for both tools")
    parser.add_argument("--peer", help="a Python that has llmcompressor")
    parser.add_argument("--verify", action="store_true", help="also time `moeq verify` of the result")
    parser.add_argument("--output", type=Path, help="keep moeq's checkpoint here")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        scratch, moeq = Path(name), [sys.executable, "-m", "moeq"]
        model = first_layers(options.model, options.layers, scratch / "model") if options.layers else options.model
        output, text = options.output or scratch / "moeq", options.calibration
        print("| Job | Seconds | CPU seconds | Peak GB |\n|---|--:|--:|--:|", flush=True)
        flags = ["--scheme", options.scheme, "--calibration", text, "--calibration-tokens", options.tokens]
        flags += ["--device", "cpu"]
        timed("moeq, GPTQ", [*moeq, "quantize", model, "-o", output, *flags])
        if options.baseline:
            old = ["env", f"PYTHONPATH={options.baseline}", sys.executable, "-P", "-m", "moeq"]
            timed("the baseline, GPTQ", [*old, "quantize", model, "-o", scratch / "baseline", *flags])
        if options.verify:
            timed("moeq verify", [*moeq, "verify", output, "--device", "cpu"])
        if options.peer:
            script = Path(__file__).with_name("gptq_peer.py")
            timed("llm-compressor, GPTQ", [options.peer, script, model, scratch / "peer", text, options.tokens])
            if not any(layer.scheme.quantized for layer in Checkpoint.open(scratch / "peer").layers):
                sys.exit("llm-compressor left the experts unquantized, so its time means nothing.")


if __name__ == "__main__":
    main()
