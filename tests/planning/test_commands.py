"""Each command that a plan prints is accepted, and writes what the plan says."""

import json
import shlex

import pytest

import moeq
from moeq.checkpoint.reader import Checkpoint
from moeq.engines.chips import CHIPS, gpu_named
from moeq.pipeline.job import make_job
from moeq.pipeline.plan import make_plan
from moeq.pipeline.recipe import load_recipe
from tests.support.command import run_moeq
from tests.support.large_models import write_planned_headers
from tests.support.models import save_tokenizer, tiny_model

MODELS = {
    "qwen3": {"layers": 2, "experts": 8, "vocabulary": 4096},
    "deepseek": {"layers": 4, "experts": 8},
    "gpt-oss": {"layers": 2, "experts": 4},
    "mixtral": {"layers": 1},
}
SETUPS = [
    {"gpu": "a100"},
    {"gpu": "RTX 4090", "gpus": 4},
    {"gpu": "h200", "gpus": 8},
    {"gpu": "h100", "gpus": 2, "engine": "sglang"},
    {"gpu": "B200", "gpus": 2, "engine": "trtllm"},
    {"gpu": "rtx5090"},
    {"gpu": "mi300x", "gpus": 8},
    {"gpu": "mi355x", "gpus": 2, "engine": "atom"},
    {"gpu": "910b", "gpus": 4},
    {"gpu": ["h100", "mi355x"], "gpus": 2},
]
GRID = [
    pytest.param(name, setup, id=f"{name}-{'-'.join(map(str, setup.values()))}")
    for name in MODELS
    for setup in SETUPS
    if setup["gpu"] != "910b" or name in ("qwen3", "deepseek")  # no engine has the others there
]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def summary_of(capsys, choice, *more):
    status, out, err = run_moeq(capsys, *shlex.split(choice["command"])[1:], "--json", *more)
    assert status == 0, (choice["command"], out, err)
    return json.loads(out) | {"warnings": err}


def assert_as_planned(choice, summary):
    assert (summary["scheme"], summary["format"]) == (choice["scheme"], choice["format"])
    assert choice["checkpoint_bytes"] == choice["disk_bytes"] == pytest.approx(summary["output_bytes"], rel=0.01)
    for serving in choice["servings"]:
        chip = CHIPS[gpu_named(serving["gpu"]).chip]
        loaders = [one for one in summary["loads_in"] if one["engine"] == serving["engine"]]
        assert choice["tp"] in next(one["tp"] for one in loaders if chip in one["hardware"].split(", "))
        assert summary["output"].rpartition("/")[2] in shlex.split(serving["serve_command"])


def dry_run_all(capsys, result):
    for choice in result["choices"]:
        if choice["command"]:
            assert_as_planned(choice, summary := summary_of(capsys, choice, "--dry-run"))
            assert "Better:" not in summary["warnings"] or choice is not result["choices"][0]


@pytest.fixture
def endless_disk(monkeypatch):
    monkeypatch.setattr("moeq.checkpoint.free_space.shortage", lambda needs: None)


@pytest.mark.parametrize(("name", "setup"), GRID)
def test_every_command_is_accepted_and_has_the_real_plan_s_size(headers_of, capsys, endless_disk, name, setup):
    result = moeq.plan(headers_of(name, **MODELS[name]), **setup)
    assert result["choices"]
    dry_run_all(capsys, result)


@pytest.mark.parametrize("gpu", ["h100", "mi355x", "910b"])
@pytest.mark.parametrize("made", [{"name": "block-fp8"}, {"scheme": "mxfp4", "target": "rocm"}, {"scheme": "w8a8"}])
def test_so_is_every_command_for_a_quantized_source(headers_of, tmp_path, capsys, endless_disk, made, gpu):
    job = make_job(Checkpoint.open(headers_of("deepseek", **MODELS["deepseek"])), load_recipe(**made))
    save_tokenizer(source := write_planned_headers(tmp_path / "source", make_plan(job)))
    dry_run_all(capsys, moeq.plan(source, gpu=gpu, gpus=2))


@pytest.mark.parametrize(("gpu", "extras"), [("l4", 2), ("a10", 1)])
def test_so_are_the_commands_that_quantize_more_than_the_experts(headers_of, capsys, endless_disk, gpu, extras):
    source = headers_of("qwen3", layers=8, experts=8, vocabulary=4096)
    small = {"gpu": f"{gpu}-2gb", "context": 20_000 * extras}
    result = moeq.plan(source, **small)
    assert max(len(choice["extras"]) for choice in result["choices"]) == extras
    dry_run_all(capsys, result)


def test_the_output_is_never_inside_the_source(tiny, capsys, monkeypatch):
    monkeypatch.chdir(tiny)
    choice = moeq.plan(".", gpu="sm89-20gb")["choices"][0]
    assert summary_of(capsys, choice, "--dry-run")["output"] == f"{tiny}-{choice['scheme']}-ada"


def test_a_calibrated_command_runs(tmp_path, capsys):
    tiny_model("qwen3_moe", "model", hidden=256, intermediate=256, experts=4, layers=1, tokenizer=True)
    choice = next(choice for choice in moeq.plan("model", gpu="b200")["choices"] if choice["scheme"] == "nvfp4")
    summary = summary_of(capsys, choice, "--calibration-tokens", "1024")
    assert summary["method"] == "gptq" and moeq.verify(summary["output"], quick=True)["passed"]


def test_the_files_that_are_written_have_that_size_and_verify(tmp_path, capsys):
    tiny_model("qwen3_moe", tmp_path / "it's a model", hidden=256, intermediate=512, experts=4, layers=1)
    choices = {choice["scheme"]: choice for choice in moeq.plan("it's a model", gpu="mi355x")["choices"]}
    for choice in (choices[scheme] for scheme in ("fp8-block", "mxfp8", "mxfp4-a4", "w4a16")):
        summary = summary_of(capsys, choice)
        assert_as_planned(choice, summary)
        written = sum(file.stat().st_size for file in (tmp_path / summary["output"]).glob("*.safetensors"))
        assert choice["checkpoint_bytes"] == pytest.approx(written, rel=0.01)
        assert choice["weight_bytes"] == pytest.approx(written, rel=0.01)
        assert moeq.verify(summary["output"], quick=True)["passed"]
