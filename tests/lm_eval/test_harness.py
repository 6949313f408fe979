"""lm-evaluation-harness scores moeq's outputs as transformers' own experts do with the same values."""

import json
import os
import subprocess
import sys

import pytest
import torch
from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager
from transformers import AutoModelForCausalLM, AutoTokenizer

import moeq
import moeq.hf
from moeq.checkpoint.reader import Checkpoint
from moeq.formats.checkpoints.registry import FORMATS
from tests.support.models import tiny_model

pytestmark = pytest.mark.interop

QUESTIONS = [  # model-written
    {"question": "A week has", "choices": ["seven days", "nine legs"], "answer": 0},
    {"question": "Ice melts into", "choices": ["sand", "water"], "answer": 1},
    {"question": "A router sends each token to", "choices": ["a few experts", "the post office"], "answer": 0},
]
CALIBRATED = {"calibration": "default", "calibration_tokens": 256, "method": "nearest"}
OUTPUTS = {
    "compressed-tensors": ("qwen3_5_moe", {"scheme": "w4a16"}),
    "deepseek-v4": ("deepseek_v4", {"scheme": "mxfp4-a8"}),
    "fastdeploy": ("ernie4_5_moe", {"scheme": "w4a8-fp8", "tp": 2}),
    "fp8": ("qwen3_moe", {"scheme": "fp8-block", "dense": "fp8-block"}),
    "modelopt": ("qwen3_moe", {"scheme": "nvfp4", "kv_cache": "fp8", **CALIBRATED}),
    "modelslim": ("qwen3_moe", {"scheme": "w8a8"}),
    "moeq": ("granitemoe", {"scheme": "bf16", "target": "rocm", "format": None}),
    "mxfp4": ("gpt_oss", {"scheme": "mxfp4"}),
    "plain": ("granitemoe", {"scheme": "bf16", "format": None}),
    "quark": ("qwen3_moe", {"scheme": "mxfp4"}),
    "quark-gpt-oss": ("gpt_oss", {"scheme": "mxfp4-a8", "static_activations": True, **CALIBRATED}),
    "w4afp8": ("qwen3_moe", {"scheme": "w4a8-fp8", **CALIBRATED}),
}
"""A model type and flags for each format."""
FLOAT32 = 1e-4  # of a log-likelihood, from sums in another order


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    tiny_model("granitemoe", folder, hidden=128, intermediate=256, experts=4, tokenizer=True)
    return folder


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    (folder / "questions.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "questions.jsonl")}, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "local.yaml").write_text(json.dumps(task))
    return folder


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)  # else it reports each load to a server


@torch.no_grad()
def log_likelihoods(folder):
    """Of each choice after its question, without the harness."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer, scores = AutoTokenizer.from_pretrained(folder), []
    for row in QUESTIONS:
        start = len(tokenizer.encode(row["question"]))
        for choice in row["choices"]:
            ids = torch.tensor(tokenizer.encode(f"{row['question']} {choice}"))
            log_probs = model(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None])
            scores.append(log_probs[start - 1 :].sum().item())
    return scores


def scores_in(samples):
    return [float(score) for sample in samples for score, _ in sample["filtered_resps"]]


def harness_scores(folder, tasks):
    results = simple_evaluate(
        model="hf",
        model_args={"pretrained": str(folder), "dtype": "float32"},
        tasks=["local"],
        task_manager=TaskManager(include_path=str(tasks), include_defaults=False),
        device="cpu",
        bootstrap_iters=0,
    )
    return scores_in(results["samples"]["local"])


def test_the_documented_command_scores_the_decoded_weights(source, tasks, tmp_path):
    moeq.quantize(source, tmp_path / "out", scheme="mxfp4", target="rocm")
    moeq.quantize(tmp_path / "out", tmp_path / "decoded", scheme="bf16")  # exact, and loaded by stock transformers
    command = "moeq.hf lm_eval --model hf --model_args pretrained=out,dtype=float32 --tasks local --device cpu"
    files = ["--include_path", tasks, "--output_path", "results", "--log_samples"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-m", *command.split(), *files], cwd=tmp_path, env=offline, check=True)
    (samples,) = tmp_path.glob("results/*/samples_local_*.jsonl")
    found = scores_in(map(json.loads, samples.read_text().splitlines()))
    assert found == pytest.approx(log_likelihoods(tmp_path / "decoded"), abs=FLOAT32)
    assert found != pytest.approx(log_likelihoods(source), abs=100 * FLOAT32)


@pytest.mark.parametrize("format", FORMATS)
def test_it_scores_every_format_as_a_plain_forward_does(format, tasks, tmp_path):
    model_type, flags = OUTPUTS[format]
    source, out = tmp_path / "source", tmp_path / "out"
    tiny_model(model_type, source, hidden=128, intermediate=256, experts=4, tokenizer=True)
    moeq.quantize(source, out, **{"format": format} | flags)
    assert Checkpoint.open(out).format.name == format
    assert harness_scores(out, tasks) == pytest.approx(log_likelihoods(out), abs=FLOAT32)
