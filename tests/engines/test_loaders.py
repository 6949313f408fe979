"""The engines that a summary lists, with their model types, sizes and commands."""

import ast
import json
import shlex

import pytest

import moeq
from moeq.display.checkpoint import inspection_text, summary_text
from moeq.display.shell import command_for
from moeq.engines import ENGINES
from tests.support.engine_cases import Sources
from tests.support.interop import assert_same_weights, our_weights, write
from tests.support.tiny import load_all, tiny_checkpoint

AWKWARD = ["my model", "it's", 'a"b\\c', "$(x); {model}", "modèle"]


def engines_of(result):
    return {loader["engine"] for loader in result["loads_in"]}


@pytest.mark.parametrize("name", AWKWARD)
def test_a_path_stays_one_word_in_the_shell_and_in_python(name):
    assert shlex.split(command_for(ENGINES["vllm"].command_with([], tp=1), name))[2] == name
    call = ast.parse(command_for(ENGINES["transformers"].command_with([], tp=1), name), mode="eval").body
    assert [argument.value for argument in call.args] == [name]


def test_a_path_is_not_taken_for_an_option():
    assert command_for("vllm serve {model}", "-out") == "vllm serve ./-out"


def test_a_kernel_ready_summary_ends_with_the_command_that_serves_it(tiny, tmp_path):
    output = tmp_path / "my out"
    summary = moeq.quantize(tiny, output, scheme="mxfp4", target="rocm", tp=2)
    last_line = f"\n  vllm serve '{output}' --tensor-parallel-size 2"
    assert summary_text(summary).endswith(last_line) and inspection_text(moeq.inspect(output)).endswith(last_line)


def test_nothing_is_said_to_serve_on_ascend(tiny, tmp_path):
    summary = moeq.quantize(tiny, tmp_path / "out", scheme="w8a8", target="ascend")
    assert summary["served"] is None and not any("Ascend" in loader["hardware"] for loader in summary["loads_in"])
    assert summary["convert_with"] == {"engine": "vllm-ascend", "target": "ascend"}


def test_granite_is_listed_only_for_the_engines_that_have_it(tmp_path):
    source = Sources(tmp_path)("granitemoe")
    assert engines_of(moeq.quantize(source, tmp_path / "out", scheme="fp8-block", dry_run=True)) == {"vllm", "sglang"}


def test_a_type_that_no_family_lists_is_left_to_the_engines_that_have_many_more(tmp_path):
    source = tiny_checkpoint(tmp_path / "in")
    config = json.loads((source / "config.json").read_text()) | {"model_type": "next_year_moe"}
    (source / "config.json").write_text(json.dumps(config))
    summary = moeq.quantize(source, tmp_path / "out", scheme="fp8-channel", engine="vllm", dry_run=True)
    assert engines_of(summary) == {"vllm", "sglang"}
    assert all("if it has a model for next_year_moe" in loader["note"] for loader in summary["loads_in"])
    with pytest.raises(moeq.MoeqError, match="not known to load next_year_moe"):
        moeq.quantize(source, tmp_path / "out", scheme="fp8-channel", engine="atom", dry_run=True)


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    """The release's experts are 2880 wide, which is 90 groups."""
    return Sources(tmp_path_factory.mktemp("source"), hidden=64, intermediate=2880, experts=2)("gpt_oss")


@pytest.mark.parametrize("tp", [4, 8])
def test_gpt_oss_is_granted_wherever_the_engine_cuts_by_groups(gpt_oss, tmp_path, tp):
    flags = {"scheme": "mxfp4", "tp": tp, "dry_run": True}
    for engine, target in (("vllm", "hopper"), ("vllm", "rocm"), ("sglang", "rocm"), ("trtllm", "blackwell")):
        summary = moeq.quantize(gpt_oss, tmp_path / "out", engine=engine, target=target, **flags)
        assert summary["format"] == "mxfp4" and summary["served"]["command"].endswith(f" {tp}")
    with pytest.raises(moeq.MoeqError, match=r"--tp 1 or 2; .*--engine vllm or sglang"):
        moeq.quantize(gpt_oss, tmp_path / "out", engine="atom", **flags)


def test_gpt_oss_in_quark_has_gate_and_up_in_alternate_rows_of_one_matrix(gpt_oss, tmp_path):
    joined = write(gpt_oss, tmp_path / "joined", "mxfp4-a8", static=True, engine="sglang", target="rocm")
    assert moeq.inspect(joined)["format"] == "quark-gpt-oss"
    moeq.convert(joined, tmp_path / "apart", format="quark")
    expert, apart = "model.layers.0.mlp.experts.1", load_all(tmp_path / "apart")
    for suffix in ("weight", "weight_scale", "bias"):
        rows = load_all(joined)[f"{expert}.gate_up_proj.{suffix}"]
        assert rows[0::2].equal(apart[f"{expert}.gate_proj.{suffix}"])
        assert rows[1::2].equal(apart[f"{expert}.up_proj.{suffix}"])
    assert_same_weights(our_weights(tmp_path / "apart"), joined, gpt_oss)
