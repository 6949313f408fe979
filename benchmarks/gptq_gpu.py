"""The time and GPU memory of calibrating one layer of DeepSeek-V3's shape, as `moeq quantize` does by default.

    python -m benchmarks.gptq_gpu

The model has that layer, the embeddings and the head, with random weights that are read from memory. The text is
random words. The codes are copied to the host, and not written.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.generated import DEEPSEEK_V3, sparse_deepseek_v3_layer
from moeq.calibration.calibration_pass import CalibrationPass
from moeq.calibration.layer_smoothing import smooth_layer, smoothing_helps
from moeq.calibration.norm_folds import find_norm_folds
from moeq.checkpoint.reader import NEW_BYTES, Checkpoint
from moeq.modeling.text.calibration_set import CALIBRATION_TOKENS, CalibrationSet
from moeq.pipeline.calibrated_rounding import CalibratedRounding
from moeq.pipeline.job import make_job
from moeq.pipeline.plan import make_plan
from moeq.pipeline.recipe import Recipe
from moeq.pipeline.stages import stages_of
from moeq.pipeline.tasks import TaskContext, run_batch

POOL_VALUES = 1 << 24


class RandomWeights(Checkpoint):
    """A bf16 checkpoint whose tensors read as random values, whatever its files hold. Norms are uneven, biases 0."""

    def __init__(self, headers: Checkpoint) -> None:
        vars(self).update(vars(headers))
        normal = torch.randn(POOL_VALUES, generator=torch.Generator().manual_seed(0))
        self._matrices, self._norms = (
            values.bfloat16().view(torch.uint8).numpy() for values in (0.02 * normal, (normal / 2).exp())
        )

    def read(self, name, offset=0, length=None, allocate=NEW_BYTES):
        tensor = self.tensors[name]
        data = allocate(tensor.nbytes - offset if length is None else length)
        if name.endswith("bias"):
            data[:] = 0
            return data
        pool = self._matrices if len(tensor.shape) == 2 else self._norms
        start = 2 * np.random.default_rng(list(name.encode())).integers(POOL_VALUES // 2)
        for piece in np.split(data, range(POOL_VALUES, len(data), POOL_VALUES)):
            piece[:] = pool[start : start + len(piece)]
        return data


def random_text(folder: Path, vocabulary: int, tokens: int) -> Path:
    """Give the model in `folder` a tokenizer whose words are numbers, and return a text of such words."""
    words = Tokenizer(models.WordLevel({str(number): number for number in range(vocabulary)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    text = folder.with_name("text.txt")
    text.write_text(" ".join(map(str, np.random.default_rng(0).integers(vocabulary, size=tokens))))
    return text


@contextmanager
def measured(step: str, device: str) -> Iterator[None]:
    """Print a table's row with the time of a `with` block, and the most GPU memory that was allocated in it."""
    on_gpu, began = device != "cpu", time.perf_counter()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    yield
    if on_gpu:
        torch.cuda.synchronize()
    peak = torch.cuda.max_memory_allocated() / 1e9 if on_gpu else 0
    print(f"| {step} | {time.perf_counter() - began:.1f} | {peak:.1f} |", flush=True)


def calibrate_layer(source: Checkpoint, scheme: str, texts: CalibrationSet, device: str, experts: int | None) -> None:
    """Take the executor's steps for the one layer of `source`, and round its `experts` busiest experts, or all."""
    plan = make_plan(make_job(source, Recipe(scheme=scheme, calibration=["default"])))
    (layer,) = source.layers
    print("| Step | Seconds | Peak GPU GB |\n|---|--:|--:|")
    with measured("Load the embeddings and the head, and find the norm's readers", device):
        calibration = CalibrationPass(source, texts, device)
        folds = find_norm_folds(calibration.model, calibration.windows) if plan.smoothed else {}
    with calibration.observe(plan.job.calibrated_schemes, hessians=True) as observers:
        with measured("Run the text through attention and the experts", device):
            observer = next(observers)
        if plan.smoothed:
            with measured("Choose the smoothing, and check it on held-out tokens", device):
                smoothing = smooth_layer(source, observer, folds[layer.name])
                if smoothing_helps(source, observer, smoothing, plan.smoothed[layer.name]):
                    observer.smoothing = smoothing

        counts = observer.token_counts
        numbers = stages_of(plan).experts[layer.name]
        numbers = sorted(numbers, key=lambda number: -counts[plan.tasks[number].index])[:experts]
        with measured(f"GPTQ of {len(numbers)} experts, and its check on held-out tokens", device):
            rounding = CalibratedRounding(observer, plan.job.recipe.chosen_method)
            context = TaskContext(source, device, lossless=False, calibrated=rounding)
            for start in range(0, len(numbers), rounding.batch_size):
                batch = {number: plan.tasks[number] for number in numbers[start : start + rounding.batch_size]}
                for _, pieces in run_batch(batch, context):
                    list(pieces)
    print(f"\nSmoothed: {observer.smoothing is not None}. Experts in a batch: {rounding.batch_size}.")
    print(f"Each expert saw from {min(counts):,} to {max(counts):,} tokens.")


def main(config: dict = DEEPSEEK_V3, arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scheme", default="mxfp4-a4")
    parser.add_argument("--tokens", type=int, default=CALIBRATION_TOKENS)
    parser.add_argument("--experts", type=int, help="round only the busiest experts, whose batch takes the most memory")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args(arguments)
    name = "CPU" if options.device == "cpu" else torch.cuda.get_device_name()
    print(f"{name}, {options.scheme}, {options.tokens:,} tokens\n")
    with tempfile.TemporaryDirectory() as scratch:
        folder = sparse_deepseek_v3_layer(Path(scratch) / "model", config)
        texts = CalibrationSet([random_text(folder, config["vocab_size"], options.tokens)], options.tokens)
        calibrate_layer(RandomWeights(Checkpoint.open(folder)), options.scheme, texts, options.device, options.experts)


if __name__ == "__main__":
    main()
