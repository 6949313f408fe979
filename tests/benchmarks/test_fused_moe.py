"""The benchmark of FusedMoE sees a fault in any expert or token, and a failed cell fails its run."""

import csv
import json
import math
from dataclasses import replace

import pytest
import torch

from benchmarks.fused_moe import cells, compare, report, rule
from benchmarks.fused_moe.problem import Problem
from benchmarks.fused_moe.weights import layer_info, random_experts
from moeq import FusedMoE
from moeq.formats.casts import decode, dequantize
from moeq.runtime.backends.triton.backend import pack, read_packed
from moeq.runtime.backends.triton.kernel_config import default_config
from moeq.runtime.device_caps import H100
from tests.support.kernel_cases import DEVICE
from tests.support.tuning import cpu_rig, with_stages

SHAPE = cells.Shape(num_experts=8, top_k=2, hidden_size=256, intermediate_size=256)


def problem_of(scheme, shape=SHAPE):
    return Problem(cells.Layer("small", shape, scheme, (1, 300), True), random_experts(shape, scheme, DEVICE))


def test_the_held_out_cells_share_no_shape_with_the_others():
    assert sum(len(layer.tokens) for layer in cells.HELD_OUT) == 120
    assert not {layer.shape for layer in cells.HELD_OUT} & {layer.shape for layer in cells.TUNED + cells.FITTING}


@pytest.mark.parametrize("scheme", cells.TEN_SCHEMES)
def test_random_experts_are_distinct_and_of_unit_gain(scheme):
    experts = problem_of(scheme).experts
    for matrix in experts.weights.projections.values():
        assert len({bytes(codes.flatten()[:64].tolist()) for codes in matrix.codes}) == SHAPE.num_experts
        assert 0.7 < dequantize(matrix).std() * math.sqrt(256) < 1.4
    assert read_packed(pack(experts))[0] == layer_info(SHAPE, scheme)
    if scheme == "w4a16":
        assert decode(matrix.codes, matrix.spec.element).min() == -8


@pytest.mark.parametrize("clamped", [False, True])
def test_padding_keeps_gate_and_up_in_their_places(clamped):
    problem = problem_of("mxfp4", replace(SHAPE, intermediate_size=64, clamped=clamped))
    padded = problem.padded_w1(problem.w1.q, channels=64, columns=0)
    gate, up = (padded[:, 0::2], padded[:, 1::2]) if clamped else padded.chunk(2, 1)
    for found, matrix in ((gate, problem.experts.weights.gate), (up, problem.experts.weights.up)):
        assert torch.equal(found[:, :64], matrix.codes) and not found[:, 64:].any()


def off_by_four(run):
    return lambda x, ids, weights: run(x, (ids + 4) % SHAPE.num_experts, weights)


def last_token_off(share):
    def spoiled(run, *inputs):
        result = run(*inputs)
        result[299:] *= 1 + share
        return result

    return lambda run: lambda *inputs: spoiled(run, *inputs)


@pytest.mark.parametrize(
    ("scheme", "fault", "failed_cells"),
    [
        ("fp8-block", lambda run: run, 0),
        ("fp8-block", off_by_four, 3),
        ("fp8-block", last_token_off(0.15), 2),
        ("w4a16", last_token_off(0.02), 2),
        ("bf16", lambda run: None, 3),
    ],
    ids=["none", "expert", "token", "a-bound-for-each-scheme", "raises"],
)
def test_a_planted_fault_fails_the_run(scheme, fault, failed_cells, tmp_path, monkeypatch):
    def build(kernel, problem):
        run = FusedMoE(problem.experts, backend="torch").run_experts
        return fault(run) if kernel == cells.OURS else run

    monkeypatch.setattr(compare, "build", build)
    path = write(tmp_path, compare.time_layer(problem_of(scheme), [cells.OURS, "peer"], lambda call, _: (1, call())))
    if failed_cells:
        with pytest.raises(SystemExit, match=f"{failed_cells} cells failed"):
            report.main(path)
    else:
        report.main(path)


def write(folder, rows):
    with (folder / "results.csv").open("w", newline="") as file:
        csv.writer(file).writerows([compare.COLUMNS, *rows])
    return folder / "results.csv"


def test_the_summary_counts_the_best_peer_that_is_right(tmp_path, capsys):
    times = [
        *[("even", 1, "moeq", 10, ""), ("even", 1, "a", 40, ""), ("even", 1, "b", 5, "wrong values")],
        *[("even", 9, "moeq", 20, ""), ("even", 9, "a", 30, ""), ("even", 9, "b", 10, "")],
        *[("skewed", 9, "moeq", 90, ""), ("skewed", 9, "a", 10, "")],
    ]
    report.main(write(tmp_path, [("s", "bf16", *row, 0, 0, failure) for *row, failure in times]), tmp_path / "a.png")
    out = capsys.readouterr().out
    assert "| all | 2 | 0.707 | 1 / 0 / 1 | 2.00 (s/bf16/even/9) |" in out
    assert "| 1 token | 1 | 0.250 |" in out and "| skewed routing | 1 | 9.000 |" in out
    assert "A peer is left out: s/bf16/even/1, b: wrong values" in out


def test_the_rule_is_timed_beside_another_and_its_neighbours(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(rule, "NEIGHBOURS", 1)
    layer = cells.Layer("small", SHAPE, "bf16", (1,))
    other = with_stages(default_config(layer_info(SHAPE, "bf16"), 2, H100), w13=1)
    records = list(rule.time_layers([layer], [1], {"small/bf16/1": other.to_dict()}, cpu_rig(), math.inf, DEVICE))
    assert [(record["role"], record["microseconds"]) for record in records] == [
        ("rule", 100),
        ("other", 80),
        ("neighbour", 100),
    ]
    (tmp_path / "out.jsonl").write_text("\n".join(map(json.dumps, records)))
    rule.report(tmp_path / "out.jsonl")
    assert "1.250" in capsys.readouterr().out
