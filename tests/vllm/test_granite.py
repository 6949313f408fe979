"""The real granite in vLLM: kernel-ready, and as the README makes it."""

import json
import os
import socket
import subprocess
import sys
import time
from urllib.request import Request, urlopen

import pytest
import torch
import transformers

import moeq
from benchmarks.vllm_engine.logits import served_logits
from moeq.checkpoint.reader import Checkpoint
from moeq.modeling.text.files import VERIFY_TEXT
from moeq.modeling.text.tokenizer import load_tokenizer
from moeq.modeling.text.windows import token_windows
from tests.support.command import run_moeq
from tests.support.manual import code_blocks, commands
from tests.support.vllm_cpu import SMALL, SMALL_CACHE, engine

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOKENS = 384
README = {words[1]: words for words in commands("README.md")}
"""Each command by its second word."""


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("granite") / "out"
    moeq.quantize(MODEL, folder, scheme="mxfp4", target="rocm")
    return folder


def test_its_kl_in_vllm_is_what_verify_finds(out):
    verified = moeq.verify(out, weights_only=True, tokens=TOKENS, device="cpu")["kl"]
    (window,) = token_windows(VERIFY_TEXT, load_tokenizer(Checkpoint.open(out)), TOKENS)
    with engine(out) as llm:
        _, logits = served_logits(llm, window.tolist())
    with torch.no_grad():
        source = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)(window[None]).logits[0]
    served = float(torch.kl_div(logits.log_softmax(1), source.log_softmax(1), log_target=True).sum(1).mean())
    print(f"KL on {len(window)} tokens: {served:.4f} in vLLM, {verified:.4f} by verify")
    assert served == pytest.approx(verified, rel=0.1)


def test_the_readme_shows_what_plan_prints(capsys):
    _, printed, _ = run_moeq(capsys, *README["plan"][1:])
    (table,) = code_blocks("README.md", "text")
    for row in table.splitlines():
        assert row[: table.index("disk")] in printed  # that column depends on what is cached
    assert " ".join(README["quantize"][:-1]) in printed and " ".join(README["serve"][3:]) in printed


@pytest.fixture(params=["kernel-ready", "readme"])
def served(request, tmp_path, monkeypatch, capsys):
    """A checkpoint and its flags. vLLM's own FP8 kernels are compiled, so moeq's stand in for them."""
    if request.param == "kernel-ready":
        return [request.getfixturevalue("out")]
    monkeypatch.chdir(tmp_path)
    assert run_moeq(capsys, *README["quantize"][1:])[0] == 0
    return [tmp_path / README["serve"][2], "--quantization", "moeq"]


@pytest.fixture
def server(served, tmp_path):
    """The address of `vllm serve`, whose processes find the stand-ins for compiled ops as one more plug-in."""
    (tmp_path / "stand_ins-0.dist-info").mkdir()
    entry_point = "[vllm.general_plugins]\nstand_ins = tests.support.vllm_cpu:install"
    (tmp_path / "stand_ins-0.dist-info" / "entry_points.txt").write_text(entry_point)
    (tmp_path / "stand_ins-0.dist-info" / "METADATA").write_text("Name: stand_ins\nVersion: 0")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = SMALL | SMALL_CACHE | {"host": "127.0.0.1", "port": port, "served_model_name": "out"}
    (tmp_path / "small.yaml").write_text(json.dumps(options))
    serve = ["vllm.entrypoints.cli.main", "serve", *served, "--enforce-eager", "--config", tmp_path / "small.yaml"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    environment.pop("VLLM_ENABLE_V1_MULTIPROCESSING", None)
    with (tmp_path / "log").open("w") as log:
        process = subprocess.Popen([sys.executable, "-m", *serve], env=environment, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 900
        while "Application startup complete" not in (log := (tmp_path / "log").read_text()):
            assert process.poll() is None and time.monotonic() < deadline, log[-6000:]
            time.sleep(1)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.terminate()
        process.wait()


def test_vllm_serve_answers(server):
    question = {"role": "user", "content": "What is the capital of France? Answer in one word."}
    body = json.dumps({"messages": [question], "max_tokens": 4, "temperature": 0}).encode()
    with urlopen(Request(f"{server}/v1/chat/completions", body, {"Content-Type": "application/json"})) as reply:
        assert "Paris" in json.load(reply)["choices"][0]["message"]["content"]
