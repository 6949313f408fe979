import math
import random
import re
from html.parser import HTMLParser

import pytest

from moeq.verification.report import render_report

VOID = {"meta"}


class Page(HTMLParser):
    def __init__(self, result):
        super().__init__()
        self.open, self.elements, self.text, self.html = [], [], "", render_report(result)
        self.feed(self.html)
        assert not self.open
        self.cells = {a["title"]: a["class"] for tag, a in self.elements if tag == "i" and "title" in a}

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

    result = {"passed": True, "checkpoint": "out/tiny-mxfp4", "source": "owner/tiny", "scheme": "mxfp4"}
    result |= {"format": "compressed-tensors", "backend": "torch", "problems": [], "notes": [], "layers": []}
    for index in range(1, layers + 1):
        layer = {"name": f"model.layers.{index}.mlp", "index": index, "scheme": "mxfp4", "relative_error": 0.201}
        layer |= {"worst_expert": 0, "experts": errors()}
        real = {"real_error": generator.uniform(0.08, 0.12), "real_experts": errors(), "routing_changed": index / 500}
        result["layers"].append(layer | (real if full else {}))
    figures = {"kl": 0.08123, "kl_standard_error": 0.0031, "kl_p99": 0.75, "top1_agreement": 0.872, "tokens": 4096}
    figures |= {"perplexity": 10.874, "source_perplexity": 10.093, "routing_changed": 0.0654}
    return result | (figures if full else {})


@pytest.mark.parametrize(("layers", "experts"), [(1, 1), (2, 4), (24, 32), (90, 512)])
def test_the_page_has_a_cell_for_every_expert_and_the_figures(layers, experts):
    page = Page(make_result(layers, experts))
    assert len(page.cells) == layers * experts
    for shown in ("Passed", "0.0812", "0.0031", "87.2%", "10.87", "10.09", "6.54%", "4,096", "owner/tiny"):
        assert shown in page.text
    assert len(page.html) < 4_000_000


def test_shades_follow_the_real_errors_and_odd_cells_stand_apart():
    result = make_result(2, 4)
    result["layers"][0]["real_experts"] = [0.01, 0.12, 1.0, 0.011]
    result["layers"][1]["real_experts"] = [None, 0.0, math.inf, math.nan]
    page = Page(result)
    assert list(page.cells.values()) == ["s0", "s4", "s7", "s0", "unused", "exact", "broken", "broken"]
    assert "layer 1, expert 2: 100.0%" in page.cells
    assert "layer 2, expert 3 (not finite); layer 1, expert 2 (100.0%)" in page.text
    assert "no tokens came" in page.text


def test_errors_that_are_alike_look_alike():
    result = make_result(1, 3)
    result["layers"][0]["real_experts"] = [0.199, 0.2, 0.201]
    assert set(Page(result).cells.values()) <= {"s3", "s4"}


def test_a_quick_result_claims_nothing_about_the_whole_model():
    result = make_result(full=False) | {"kl": None}
    result["layers"][0]["experts"][0] = None
    page = Page(result)
    assert len(page.cells) == 12
    assert page.cells["layer 1, expert 0: not finite"] == "broken"
    assert "whole model was not run" in page.text
    assert "KL" not in page.text


@pytest.mark.parametrize("value", [0.0, None, math.inf, math.nan])
def test_figures_of_zero_or_no_number_still_draw(value):
    result = make_result() | {"kl": value, "perplexity": value, "passed": False, "problems": ["KL is too large."]}
    for layer in result["layers"]:
        layer |= {"relative_error": value, "real_error": value, "real_experts": [value] * 4, "routing_changed": 0.0}
    page = Page(result)
    assert "Failed" in page.text
    assert "1 problem found" in page.text
    assert not re.search(r"\b(nan|inf|None)\b", page.html)


def test_a_run_that_failed_before_any_layer_lists_every_problem():
    problems = [f"Shard {number} has changed." for number in range(30)]
    page = Page({"passed": False, "checkpoint": "out", "problems": problems, "layers": []})
    assert all(problem in page.text for problem in problems)


def test_folders_are_named_without_their_paths():
    source = f"/home/ada/hub/models--owner--tiny/snapshots/{'a' * 40}"
    page = Page(make_result() | {"checkpoint": "/home/ada/tiny-mxfp4", "source": source})
    assert "tiny-mxfp4" in page.text and "owner/tiny" in page.text and "/home" not in page.html


def test_users_text_stays_text_and_nothing_is_fetched():
    typed = "<script>alert(1)<\\/script><img src=x> \"'& $body \udcff"
    result = make_result() | dict.fromkeys(["checkpoint", "source", "scheme", "format", "backend", "text"], typed)
    result |= {"problems": [typed], "notes": [typed]}
    result["layers"][0] |= {"name": typed, "scheme": typed}
    page = Page(result)
    assert page.text.count(typed.replace("\udcff", "?")) == 10
    assert not any(tag in ("script", "img", "link") or {"src", "href"} & set(a) for tag, a in page.elements)
    assert not re.search(rb"url\(|@import|https?:", page.html.encode())
