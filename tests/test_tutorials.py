"""The commands of the README and the getting-started pages, run in order on tiny models from the stand-in Hub."""

import re
import shlex
from itertools import pairwise
from pathlib import Path

import pytest

from tests.support.command import run_moeq
from tests.support.manual import TUTORIALS, commands
from tests.support.models import tiny_model
from tests.support.stand_in_hub import stand_in_hub

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
MODELS = {GRANITE: ("granitemoe", 512), "Qwen/Qwen3-30B-A3B": ("qwen3_moe", 768)}
"""Each model's type, and the real width of its experts, which decides the TP sizes that it can have."""
NOT_RUN = [["pip"], ["make"], ["curl"], ["hf", "auth"], ["python", "-m", "venv"], ["moeq", "selftest"]]
"""How the commands begin that install or sign in, or that need a server or a GPU."""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp("model") for name in MODELS}
    for name, (model_type, width) in MODELS.items():
        tiny_model(model_type, folders[name], hidden=256, intermediate=width, experts=2, layers=1, tokenizer=True)
    return folders


@pytest.fixture
def hub(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with stand_in_hub(tmp_path / "hf") as hub:
        hub.owners.add("YOUR-NAME")
        for name, folder in models.items():
            hub.put(name, folder)
        yield hub


def offered(text):
    """The commands that moeq prints to be pasted: indented, or after a choice's number."""
    lines = re.findall(r"^[ \d] +((?:\w+=\S+ )*(?:moeq|vllm|python) .+)$", text, re.MULTILINE)
    return [shlex.split(line) for line in lines]


def without(flag, words):
    return [word for before, word in pairwise(["", *words]) if flag not in (before, word)]


def follow(steps, capsys):
    """Runs moeq's commands, and returns those that they print. An engine's command must be one of those."""
    printed = []
    for words in steps:
        if any(words[: len(start)] == start for start in NOT_RUN):
            continue
        if words[0] == "moeq":
            status, out, errors = run_moeq(capsys, *words[1:])
            assert status == 0 and "Better:" not in errors, (words, out, errors)
            printed += offered(out)
        else:
            assert without("--max-model-len", words) in printed
    return printed


@pytest.mark.parametrize("page", TUTORIALS)
def test_a_page_can_be_followed(page, hub, capsys):
    assert follow(commands(page), capsys)


def test_a_command_that_moeq_does_not_print_is_found(hub, capsys):
    quantize = f"moeq quantize {GRANITE} --scheme fp8-block --engine vllm --target mi300x -o out".split()
    serve = ["vllm", "serve", "out", "--tensor-parallel-size", "1"]
    assert follow([quantize, ["VLLM_ROCM_USE_AITER=1", *serve]], capsys)
    with pytest.raises(AssertionError):
        follow([quantize, serve], capsys)


@pytest.mark.parametrize("gpu", ["h100", "mi300x", "rtx4090"])
def test_the_readme_leads_from_plan_s_first_choice_to_an_upload(gpu, hub, capsys):
    shown = {words[1]: words for words in commands("README.md") if words[0] == "moeq"}
    quantize, serve, *_ = follow([[*shown["plan"][:-1], gpu]], capsys)
    assert without("-o", quantize) == [gpu if word == "h100" else word for word in without("-o", shown["quantize"])]

    folder, shown_folder = quantize[-1], shown["quantize"][-1]
    rest = [[folder if word == shown_folder else word for word in shown[name]] for name in ("verify", "upload")]
    follow([quantize, serve, *rest], capsys)
    uploaded = hub.repos[shown["upload"][-1]].files
    assert uploaded["model.safetensors"] == Path(folder, "model.safetensors").read_bytes()
    assert "moeq-accuracy.json" in uploaded
