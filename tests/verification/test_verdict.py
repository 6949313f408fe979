"""The three lines that end a verify."""

import re
from pathlib import Path

import moeq
from moeq.engines.usual_kl import USUAL_KL


def test_the_verdict_gives_the_files_and_the_loss_apart(out):
    result = moeq.verify(out, tokens=64, max_kl=0)
    assert result["files_right"] and not result["passed"]
    headline, files, loss = result["verdict"].values()
    assert headline == "FAILED: 1 problem" and files.startswith("Right")
    assert f"KL is {result['kl']:.4f} on " in loss and re.search(r"granite.* 0.0764 for mxfp4", loss)


def test_the_usual_costs_are_those_of_the_manual():
    page = (Path(__file__).parents[2] / "docs" / "accuracy.md").read_text("utf-8")
    table = {}
    for scheme, method, kl in re.findall(r"^\| `([\w-]+)` \| (\w+) \|[^|]+\|[^|]+\| ([\d.]+) ±", page, re.MULTILINE):
        table.setdefault(scheme, {})[method] = float(kl)
    assert table == USUAL_KL
