"""One job on several ranks, over gloo on loopback."""

import json
import os
import socket
import subprocess
import sys

import moeq
from tests.support.command import run_moeq
from tests.support.models import tiny_model
from tests.support.tiny import file_bytes

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
DYING = """
import os
from moeq.cli import main
from moeq.pipeline.writer import ShardWriter

def write(self, task, pieces, original=ShardWriter.write):
    original(self, task, pieces)
    self.commit()
    if os.environ["RANK"] == "1":
        os.kill(os.getpid(), 9)

ShardWriter.write = write
main()
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def torchrun(ranks, *program):
    place = ["--master-addr", "127.0.0.1", "--master-port", free_port(), "--nproc-per-node", str(ranks)]
    command = [sys.executable, "-m", "torch.distributed.run", *place, *program]
    return subprocess.run(command, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=600)


def quantize_on(ranks, *arguments):
    done = torchrun(ranks, "-m", "moeq", "quantize", *arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_dead_rank_fails_the_job_and_more_ranks_finish_it_with_one_processs_bytes(tiny, tmp_path):
    arguments = [tiny, "-o", out := tmp_path / "out", "--scheme", "mxfp4", "--max-shard-size", "300kB"]
    shared = os.environ | LOOPBACK | {"MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    command = [sys.executable, "-c", DYING, "quantize", *arguments, "--distributed"]
    ranks = [subprocess.Popen(command, env=shared | {"RANK": rank}, stderr=subprocess.PIPE, text=True) for rank in "01"]
    errors = [rank.communicate(timeout=300)[1] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [1, -9] and "Another rank died" in errors[0]
    assert not out.exists() and any(tmp_path.glob("*/journal-*"))

    assert quantize_on(3, *arguments)["ranks"] == 3
    moeq.quantize(tiny, tmp_path / "alone", scheme="mxfp4", max_shard_size="300kB")
    assert file_bytes(out) == file_bytes(tmp_path / "alone") and len(list(tmp_path.iterdir())) == 2


def test_ranks_share_a_layers_experts_for_gptq_and_its_smoothing(tmp_path):
    tiny_model("qwen3_moe", source := tmp_path / "source", tokenizer=True)
    flags = ["--scheme", "mxfp4", "--smooth", "--calibration", "default", "--calibration-tokens", "512"]
    assert quantize_on(2, source, "-o", tmp_path / "out", *flags)["method"] == "gptq"
    moeq.quantize(
        source, tmp_path / "alone", scheme="mxfp4", smooth=True, calibration="default", calibration_tokens=512
    )
    together, alone = (moeq.verify(tmp_path / name, quick=True) for name in ("out", "alone"))
    assert together["passed"]
    for ours, theirs in zip(together["layers"], alone["layers"], strict=True):
        assert abs(ours["relative_error"] / theirs["relative_error"] - 1) < 0.05


USERS_SCRIPT = """
import subprocess, sys
import torch.distributed as dist
import moeq

source, root = sys.argv[1:]
dist.init_process_group("gloo")
if dist.get_rank() == 0:
    assert moeq.quantize(source, f"{root}/call", scheme="fp8")["ranks"] == 1
    command = [sys.executable, "-m", "moeq", "quantize", source, "--scheme", "fp8", "-o", f"{root}/command"]
    subprocess.run(command, check=True, timeout=300)
dist.barrier()
assert moeq.quantize(source, f"{root}/shared", scheme="fp8", distributed=True)["ranks"] == 2
dist.barrier()
dist.destroy_process_group()
"""


def test_a_users_script_shares_work_only_when_it_asks_to(tiny, tmp_path):
    (tmp_path / "train.py").write_text(USERS_SCRIPT)
    done = torchrun(2, tmp_path / "train.py", tiny, tmp_path)
    assert done.returncode == 0, done.stderr
    assert file_bytes(tmp_path / "call") == file_bytes(tmp_path / "command") == file_bytes(tmp_path / "shared") != {}


def test_stray_variables_make_no_rank_of_a_lone_command(tiny, tmp_path, capsys, monkeypatch):
    for name, value in (LOOPBACK | {"WORLD_SIZE": "2", "RANK": "1"}).items():
        monkeypatch.setenv(name, value)
    quantize = ["quantize", tiny, "--scheme", "fp8", "-o", tmp_path / "out", "--json"]
    code, _, error = run_moeq(capsys, *quantize, "--distributed")
    assert code == 2 and "MASTER_PORT" in error
    assert json.loads(run_moeq(capsys, *quantize)[1])["ranks"] == 1
    assert json.loads(run_moeq(capsys, "inspect", tiny, "--json")[1])["layers"]


def test_torchruns_summary_ends_with_the_refusal(tiny):
    done = torchrun(1, "-m", "moeq", "quantize", tiny, "--scheme", "mxpf4")
    assert done.returncode and "Did you mean mxfp4?" in done.stderr.rpartition("Root Cause")[2]
