"""At the real models' shapes, block FP8 with `--dense` is as small as a checkpoint with all its linears in FP8."""

import math

import pytest

from moeq.checkpoint.reader import Checkpoint
from moeq.pipeline.job import make_job
from moeq.pipeline.plan import make_plan
from moeq.pipeline.recipe import load_recipe
from tests.support.large_models import deepseek_v3, qwen3, write_headers

UNQUANTIZED = ("embed_tokens.weight", "head.weight", "mlp.gate.weight", "norm.weight", "eh_proj.weight")


def planned_bytes(source, **flags):
    return sum(shard.size for shard in make_plan(make_job(source, load_recipe(**flags))).shards)


@pytest.mark.parametrize(("model", "billions"), [(qwen3, 30.5), (deepseek_v3, 684.5)])
def test_block_fp8_is_within_two_percent_of_all_linears_in_fp8(tmp_path, model, billions):
    config, shapes = model()
    rest = {name: shape for name, shape in shapes.items() if name.endswith(UNQUANTIZED)}
    linears = {name: shape for name, shape in shapes.items() if name not in rest}
    assert round(sum(map(math.prod, shapes.values())) / 1e9, 1) == billions
    codes = sum(map(math.prod, linears.values()))
    scales = sum(4 * math.ceil(rows / 128) * math.ceil(columns / 128) for rows, columns in linears.values())
    expected = codes + scales + 2 * sum(map(math.prod, rest.values()))

    source = Checkpoint.open(write_headers(tmp_path, config, shapes), weights=False)
    assert 1 <= planned_bytes(source, name="block-fp8") / expected < 1.02
    assert planned_bytes(source, scheme="fp8-block") / expected > 1.02
