import base64
import io
import math
import random
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from matplotlib.image import imread

import moeq
from moeq.display.verification import verification_text
from moeq.verification.report.charts import MARKS
from moeq.verification.report.page import render_report
from tests.support.models import tiny_model

VOID = {"meta", "img"}
SVG = "data:image/svg+xml;base64,"
HREF = "{http://www.w3.org/1999/xlink}href"


class Page(HTMLParser):
    def __init__(self, result):
        super().__init__()
        self.open, self.elements, self.text, self.html = [], [], "", render_report(result)
        self.feed(self.html)
        assert not self.open
        self.text = " ".join(self.text.split())
        self.charts = [base64.b64decode(a["src"].removeprefix(SVG)) for tag, a in self.elements if tag == "img"]

    def cells(self):
        """The colour of each cell of the heat map, [layers, experts, RGB], as a browser would stack its pictures."""
        images = ElementTree.fromstring(self.charts[0]).iterfind(".//{*}g[@id='axes_1']//{*}image")
        first, *others = (imread(io.BytesIO(base64.b64decode(image.get(HREF).split(",")[1]))) for image in images)
        for other in others:
            first = np.where(other[..., 3:] > 0, other, first)
        assert (first[..., 3] == 1).all()
        return first[..., :3]

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        self.open += [] if tag in VOID else [tag]

    def handle_endtag(self, tag):
        assert self.open.pop() == tag

    def handle_data(self, data):
        self.text += "" if self.open[-1:] == ["style"] else f"{data} "


def make_result(layers=3, experts=4, full=True):
    generator = random.Random(0)

    def errors():
        return [generator.uniform(0.05, 0.2) for _ in range(experts)]

    result = {"passed": True, "checkpoint": "/out/tiny-mxfp4", "source": "owner/tiny", "scheme": "mxfp4"}
    result |= {"format": "compressed-tensors", "backend": "torch", "problems": [], "notes": [], "layers": []}
    result["verdict"] = {"headline": "PASSED", "files": "Right.", "loss": "Moderate."}
    for index in range(1, layers + 1):
        layer = {"name": f"model.layers.{index}.mlp", "index": index, "scheme": "mxfp4", "relative_error": 0.201}
        layer |= {"worst_expert": 0, "experts": errors()}
        real = {"real_error": generator.uniform(0.08, 0.12), "real_experts": errors(), "routing_changed": index / 500}
        result["layers"].append(layer | (real if full else {}))
    figures = {"kl": 0.08123, "kl_standard_error": 0.0031, "kl_p99": 0.75, "top1_agreement": 0.872, "tokens": 4096}
    figures |= {"perplexity": 10.874, "source_perplexity": 10.093, "routing_changed": 0.0654, "text": "a.txt"}
    return result | (figures if full else {})


def is_marked(cell, label):
    return cell.tolist() == pytest.approx(to_rgb(MARKS[label]), abs=1.5 / 255)


@pytest.mark.parametrize(("layers", "experts"), [(1, 1), (24, 32), (90, 512)])
def test_the_page_has_a_cell_for_every_expert_and_the_figures(layers, experts):
    page = Page(make_result(layers, experts))
    assert page.cells().shape[:2] == (layers, experts)
    assert len(page.charts) == 3
    for shown in ("PASSED", "0.0812", "0.0031", "87.2%", "10.87", "10.09", "6.54%", "4,096", "owner/tiny"):
        assert shown in page.text
    assert len(page.html) < 1_000_000


def test_shades_follow_the_real_errors_and_odd_cells_stand_apart():
    result = make_result(2, 4)
    result["layers"][0]["real_experts"] = [0.01, 0.12, 1.0, 0.02]
    result["layers"][1]["real_experts"] = [None, 0.0, math.inf, math.nan]
    page = Page(result)
    shaded, marked = page.cells()
    assert shaded.sum(1).argsort().tolist() == [2, 1, 3, 0]  # darkest first
    assert all(map(is_marked, marked, ["no tokens came", "exact", "not finite", "not finite"]))
    assert "layer 2, expert 3 (not finite); layer 1, expert 2 (100.0%)" in page.text


def test_errors_that_are_alike_look_alike():
    result = make_result(1, 3)
    result["layers"][0]["real_experts"] = [0.199, 0.2, 0.201]
    assert np.ptp(Page(result).cells(), axis=1).max() < 0.1


def test_a_quick_result_claims_nothing_about_the_whole_model():
    result = make_result(full=False) | {"kl": None}
    result["layers"][0]["experts"][0] = None
    page = Page(result)
    assert is_marked(page.cells()[0, 0], "not finite")
    assert "KL" not in page.text and len(page.charts) == 2


@pytest.mark.parametrize("value", [0.0, None, math.inf, math.nan])
def test_figures_of_zero_or_no_number_still_draw(value):
    result = make_result() | {"kl": value, "perplexity": value}
    for layer in result["layers"]:
        layer |= {"relative_error": value, "real_error": value, "real_experts": [value] * 4, "routing_changed": 0.0}
    page = Page(result)
    assert is_marked(page.cells()[0, 0], "exact" if value == 0 else "not finite")
    assert not re.search(r"\b(nan|inf|None)\b", page.text)


def test_a_run_that_failed_before_any_layer_lists_every_problem_and_warning():
    problems = [f"Shard {number} has changed." for number in range(30)]
    page = Page(make_result(0, full=False) | {"passed": False, "problems": problems, "warnings": ["Expert 3 is odd."]})
    assert all(message in page.text for message in [*problems, "Warnings Expert 3 is odd."])
    assert ("b", {"class": "failed"}) in page.elements


def test_folders_are_named_without_their_paths():
    source = f"/home/ada/hub/models--owner--tiny/snapshots/{'a' * 40}"
    result = make_result() | {"checkpoint": "/home/ada/tiny-mxfp4", "source": source, "later_key": "/home/ada"}
    page = Page(result)
    assert "tiny-mxfp4" in page.text and "owner/tiny" in page.text and "/home" not in page.html


DAMAGE = {
    "none": lambda source, out: None,
    "source moved": lambda source, out: shutil.rmtree(source),
    "source cut": lambda source, out: (source / "model.safetensors").write_bytes(b"cut"),
    "shard cut": lambda source, out: (out / "model.safetensors").write_bytes(b"cut"),
    "config broken": lambda source, out: (out / "config.json").write_text("{"),
}


@pytest.mark.parametrize("quick", [True, False])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_real_report_has_the_terminal_s_verdict_and_no_local_path(tmp_path, damage, quick):
    source, out = tmp_path / "acme" / "model", tmp_path / "acme" / "out"
    tiny_model("qwen3_moe", source, layers=1, experts=2, tokenizer=True)
    moeq.quantize(source, out, scheme="fp8-channel")
    DAMAGE[damage](source, out)
    result = moeq.verify(out, quick=quick, tokens=64, report=tmp_path / "report.html")
    page = Page(result)
    assert (tmp_path / "report.html").read_text("utf-8") == page.html
    assert "acme" not in page.text and str(tmp_path) not in page.html and sys.prefix not in page.html
    printed = " ".join(verification_text(result).split())
    assert all(line in page.text and line in printed for line in result["verdict"].values())


def test_users_text_stays_text_and_nothing_is_fetched():
    typed = "<script>alert(1)<\\script><img src=x> \"'& {{ 6 * 7 }} $\\x$"
    result = make_result() | dict.fromkeys(["checkpoint", "source", "scheme", "format", "backend", "text"], typed)
    result |= {key: [typed] for key in ("problems", "warnings", "notes")}
    result["verdict"] = dict.fromkeys(result["verdict"], typed)
    result["layers"][0] |= {"name": typed, "scheme": typed}
    page = Page(result)
    assert page.text.count(typed) == 16
    assert not any(tag in ("script", "link") or "href" in a for tag, a in page.elements)
    assert [a["src"][: len(SVG)] for _, a in page.elements if "src" in a] == [SVG] * 3
    assert not re.search(r"url\(|@import|https?:", page.html)


def test_matplotlib_is_imported_only_for_a_report():
    code = "import sys, moeq.cli, moeq.verification.verify; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
