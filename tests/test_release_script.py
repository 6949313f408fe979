"""The manual's release script, run by sh against the stand-in Hub."""

import json
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from tests.support.command import run_moeq
from tests.support.manual import code_blocks
from tests.support.models import tiny_model
from tests.support.stand_in_hub import stand_in_hub

SCRIPT = next(block for block in code_blocks("docs/release.md", "sh") if block.startswith("#!"))
ASK_THE_TEST = 'moeq() { printf "\'%s\' " "$@"; echo; read -r status; return "$status"; }\n'
"""Each command is run in the test's own process, which has torch loaded, and its exit status goes back to the shell."""
REPO = "team/quantized"


def release(capsys, *arguments):
    """The script's exit status, and all that its commands printed."""
    command, printed = ["sh", "-c", ASK_THE_TEST + SCRIPT, "release.sh", *map(str, arguments)], ""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as shell:
        for line in shell.stdout:
            status, *streams = run_moeq(capsys, *shlex.split(line))
            printed += "".join(streams)
            print(status, file=shell.stdin, flush=True)
    return shell.returncode, printed


@torch.no_grad()
def save_fine_tune(folder, gain):
    """The larger its experts' share of the output, the more it loses to rounding them."""
    model = tiny_model("qwen3_moe", folder, hidden=128, intermediate=128, experts=2, layers=1, tokenizer=True)
    model.model.layers[0].mlp.experts.down_proj.mul_(gain)
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("on_the_hub", [True, False])
def test_the_script_releases_a_good_week_and_stops_at_a_worse_one(on_the_hub, tmp_path, monkeypatch, capsys):
    assert len(SCRIPT.splitlines()) < 20
    monkeypatch.chdir(tmp_path)
    Path("traffic.jsonl").write_text(json.dumps({"text": "Where is my order? It was due on the 3rd. " * 6}))
    Path("card.md").write_text("# Our weekly model\n")
    with stand_in_hub(tmp_path / "hf") as hub:

        def week(gain, *weeks):
            shutil.rmtree(tmp_path / "tuned", ignore_errors=True)
            model = save_fine_tune(tmp_path / "tuned", gain)
            if on_the_hub:
                hub.put("team/tuned", model)
            return release(capsys, "team/tuned" if on_the_hub else model, REPO, *weeks)

        status, printed = week(0.25, "w1")
        assert status == 0, printed
        status, printed = week(0.125, "w2", "w1")
        assert status == 0 and printed.count("Baseline  better") == 4, printed
        assert ("recorded KLs were used" in printed) != on_the_hub
        for target in ("hopper", "mi355"):
            commit, files = hub.repos[REPO].at(target)
            assert commit == hub.repos[REPO].at(f"{target}-w2")[0] and b"Our weekly model" in files["README.md"]
            assert files["model.safetensors"] == (tmp_path / "w2" / target / "model.safetensors").read_bytes()

        status, printed = week(0.25, "w3", "w2")
        assert status == 1 and "above the baseline's" in printed
        assert hub.repos[REPO].at("mi355")[0] == commit and not any("w3" in tag for tag in hub.repos[REPO].tags)
