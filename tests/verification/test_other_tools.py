"""Anyone's checkpoint passes if it is sound, however it was transformed, and each planted fault is named."""

import json
import re

import pytest
import torch
import transformers

import moeq
from moeq.checkpoint.reader import Checkpoint
from moeq.modeling.text.files import VERIFY_TEXT
from moeq.modeling.text.tokenizer import load_tokenizer
from moeq.modeling.text.windows import token_windows
from tests.support import other_tools
from tests.support.faults import edit_json
from tests.support.integer_sources import AWQ_ORDER, in_words
from tests.support.other_tools import EXPERT, damaged, move_scales, pack, rotate, save_beside, smooth, transformed
from tests.support.stand_in_hub import stand_in_hub
from tests.support.tiny import load_all

pytest.importorskip("compressed_tensors")
pytestmark = pytest.mark.interop

TOKENS = 64
KINDS = {
    "plain": {},
    "asymmetric": {"symmetric": False},
    "scales moved": {"transform": move_scales},
    "smoothed": {"transform": smooth},
    "like awq": {"transform": smooth, "symmetric": False, "attention": True, "dtype": torch.float16},
    "rotated": {"transform": rotate},
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return other_tools.save_source(tmp_path_factory.mktemp("theirs") / "source")


@pytest.fixture(scope="module")
def made(source):
    return {kind: pack(source, source.with_name(kind), **settings) for kind, settings in KINDS.items()}


@torch.no_grad()
def forward(folder, source):
    ids = token_windows(VERIFY_TEXT, load_tokenizer(Checkpoint.open(source)), TOKENS)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(ids, labels=ids)


def unpacked(source, folder, copy):
    """The checkpoint in floats, by compressed-tensors' own decompressor."""
    from tests.interop.test_compressed_tensors import their_weights

    tensors = {name: tensor for name, tensor in load_all(folder).items() if ".weight_" not in name}
    weights = {f"{module}.weight": weight for module, weight in their_weights(folder).items()}
    return save_beside(source, copy, tensors | weights)


@pytest.mark.parametrize("transform", [move_scales, smooth, rotate])
def test_the_transforms_are_exact(transform, source, tmp_path):
    changed = save_beside(source, tmp_path / "changed", transformed(source, transform))
    torch.testing.assert_close(forward(changed, source).logits, forward(source, source).logits, rtol=0, atol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_a_sound_one_passes_with_the_kl_of_its_own_forward(kind, made, source, tmp_path):
    result = moeq.verify(made[kind], against=source, tokens=TOKENS)
    assert result["problems"] == result["warnings"] == []
    is_transformed = "transform" in KINDS[kind]
    assert ("judged by what they compute" in " ".join(result["notes"])) == is_transformed
    assert ("transformed the weights" in result["verdict"]["files"]) == is_transformed
    assert all(0.05 < layer[key] < 0.3 for layer in result["layers"] for key in ("relative_error", "real_error"))

    own = forward(unpacked(source, made[kind], tmp_path / "floats"), source)
    p, q = (one.logits[0].double().log_softmax(1) for one in (forward(source, source), own))
    assert result["kl"] == pytest.approx(float((p.exp() * (p - q)).sum(1).mean()), rel=0.03)  # theirs are bf16
    alone = moeq.verify(made[kind], tokens=TOKENS)
    assert alone["passed"] and alone["kl"] is None and alone["source"] is None
    assert alone["perplexity"] == pytest.approx(float(own.loss.exp()), rel=2e-3) == result["perplexity"]
    assert "no better than guessing" in alone["warnings"][0]  # the model was never trained


def swap(tensors, one, other):
    for name in [name for name in tensors if name.startswith(one)]:
        twin = name.replace(one, other)
        tensors[name], tensors[twin] = tensors[twin], tensors[name]


def reverse_nibbles(tensors):
    codes = tensors[f"{EXPERT}.down_proj.weight_packed"].view(torch.uint8)
    codes.copy_(codes >> 4 | codes << 4)


def times_1000(tensors):
    tensors[f"{EXPERT}.down_proj.weight_scale"] *= 1000


FAULTS = {
    "scales times 1000": (times_1000, True),
    "codes lost": (lambda tensors: tensors[f"{EXPERT}.up_proj.weight_packed"].zero_(), True),
    "a scale is NaN": (lambda tensors: tensors[f"{EXPERT}.gate_proj.weight_scale"][3, 1].fill_(torch.nan), True),
    "gate and up swapped": (lambda tensors: swap(tensors, f"{EXPERT}.gate_proj", f"{EXPERT}.up_proj"), False),
    "experts swapped": (lambda tensors: swap(tensors, EXPERT, EXPERT[:-1] + "3"), False),
    "nibbles reversed": (reverse_nibbles, False),
    "scales halved": (lambda tensors: tensors[f"{EXPERT}.down_proj.weight_scale"].div_(2), False),
}
"""Each fault, and whether it shows without the source."""


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("fault", "shows_alone"), FAULTS.values(), ids=FAULTS)
def test_a_wrong_expert_is_named_and_no_other(kind, fault, shows_alone, made, source, tmp_path):
    folder = damaged(made[kind], tmp_path / "damaged", fault)
    compared, alone = (moeq.verify(folder, quick=True, against=against)["problems"] for against in (source, None))
    names = ("Expert 2 of layer 1", f"Tensor {EXPERT}.")
    assert compared[0].startswith(names) and all(one.startswith((*names, "Expert 3 of layer 1")) for one in compared)
    assert [problem.startswith(names) for problem in alone] == [True] * shows_alone


@pytest.mark.parametrize("kind", KINDS)
def test_a_wrong_declaration_is_named_with_no_source(kind, made, tmp_path):
    folder = damaged(made[kind], tmp_path / "damaged", lambda tensors: None)
    declared = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=declared | {"ignore": [*declared["ignore"], "re:.*1.mlp.*"]})
    assert "model.layers.1.mlp.experts" in moeq.verify(folder, quick=True)["problems"][0]


@pytest.mark.parametrize(
    ("kind", "tensor", "quick"),
    [
        ("plain", "model.layers.1.post_attention_layernorm.weight", True),
        ("plain", "model.layers.1.mlp.gate.weight", True),
        ("scales moved", "model.layers.0.self_attn.q_proj.weight", True),
        ("smoothed", "model.layers.1.self_attn.o_proj.weight", True),
        ("smoothed", "model.layers.1.self_attn.k_proj.weight", False),
        ("smoothed", "model.layers.0.mlp.shared_expert.up_proj.weight", False),
        ("like awq", "model.layers.1.mlp.gate.weight", True),
        ("like awq", "model.layers.0.self_attn.v_proj.weight_packed", False),
        ("rotated", "model.layers.0.mlp.gate.weight", True),
        ("rotated", "model.layers.1.self_attn.o_proj.weight", False),
        ("rotated", "lm_head.weight", False),
    ],
)
def test_a_wrong_tensor_outside_the_experts_is_named(kind, tensor, quick, made, source, tmp_path):
    folder = damaged(made[kind], tmp_path / "damaged", lambda tensors: tensors[tensor].copy_(tensors[tensor].flip(0)))
    result = moeq.verify(folder, against=source, quick=True)
    if not quick:
        assert result["passed"] and "Only running the whole model" in result["warnings"][0]
        result = moeq.verify(folder, against=source, tokens=TOKENS)
    (problem,) = result["problems"]
    assert tensor.removesuffix("_packed") in problem and not result["files_right"]


def test_routers_that_the_smoothing_forgot_are_named(made, source, tmp_path):
    routers = {name: tensor for name, tensor in load_all(source).items() if name.endswith("mlp.gate.weight")}
    folder = damaged(made["smoothed"], tmp_path / "damaged", lambda tensors: tensors.update(routers))
    problems = moeq.verify(folder, against=source, quick=True)["problems"]
    assert [problem.split(", a router, was not")[0] for problem in problems] == [f"Tensor {name}" for name in routers]


def test_shared_experts_that_the_smoothing_forgot_are_found_though_they_are_copies(made, source, tmp_path):
    copies = {name: one for name, one in load_all(source).items() if re.search("shared_expert|attn|input_layer", name)}
    folder = damaged(made["smoothed"], tmp_path / "damaged", lambda tensors: tensors.update(copies))
    problems = moeq.verify(folder, against=source, tokens=TOKENS)["problems"]
    assert [problem[:7] for problem in problems] == ["Layer 0", "Layer 1"] and "post_attention_layernorm" in problems[0]


def test_two_wrong_tensors_do_not_pass_for_a_transform(made, source, tmp_path):
    names = "model.embed_tokens.weight", "lm_head.weight"
    folder = damaged(made["plain"], tmp_path / "damaged", lambda tensors: [tensors[name][:9].zero_() for name in names])
    assert len(moeq.verify(folder, against=source, quick=True)["problems"]) == 2


@pytest.mark.parametrize("method", ["awq", "gptq"])
def test_awq_and_gptq_are_verified(method, source, tmp_path):
    tensors = {name: tensor.half() for name, tensor in transformed(source, smooth).items()}
    for module in [name.removesuffix(".weight") for name in tensors if name.endswith("_proj.weight")]:
        groups = tensors.pop(f"{module}.weight").float().unflatten(1, (-1, 32))
        scales = ((groups.amax(2) - groups.amin(2)) / 15).half()
        zeros = (-groups.amin(2) / scales).round()
        codes = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, 15).flatten(1)
        order = AWQ_ORDER if method == "awq" else None
        qweight = in_words(codes.T, 4, order) if method == "awq" else in_words(codes, 4).T
        stored = {"qweight": qweight.int(), "qzeros": in_words(zeros.T, 4, order).int(), "scales": scales.T}
        tensors |= {f"{module}.{key}": tensor for key, tensor in stored.items()}
    declared = {"awq": {"zero_point": True}, "gptq": {"sym": False, "checkpoint_format": "gptq_v2"}}[method]
    declared |= {"quant_method": method, "bits": 4, "group_size": 32}
    folder = save_beside(source, tmp_path / method, tensors, quantization_config=declared)
    result = moeq.verify(folder, against=source, tokens=TOKENS)
    assert (
        result["problems"] == [] and result["kl"] > 0 and result["format"] == moeq.inspect(folder)["format"] == method
    )
    broken = damaged(folder, tmp_path / "broken", lambda tensors: tensors[f"{EXPERT}.up_proj.scales"].mul_(1000))
    for against in (source, None):
        assert moeq.verify(broken, against=against, quick=True)["problems"][0].startswith("Expert 2 of layer 1")


def test_a_head_that_was_untied_and_prediction_layers_that_were_dropped_are_no_faults(source, tmp_path):
    tensors = load_all(source)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    folder = pack(save_beside(source, tmp_path / "untied", tensors), tmp_path / "theirs")
    del tensors["lm_head.weight"]
    tensors |= {name: torch.ones(2, 2) for name in ("model.layers.2.eh_proj.weight", "mtp.fc.weight")}
    tied = save_beside(source, tmp_path / "tied", tensors, tie_word_embeddings=True)
    result = moeq.verify(folder, against=tied, quick=True)
    assert result["problems"] == [] and "multi-token prediction" in result["warnings"][0]

    half = damaged(folder, tmp_path / "half", lambda own: own.update({"mtp.fc.weight": torch.ones(2, 2)}))
    assert "eh_proj.weight of the source is missing" in moeq.verify(half, against=tied, quick=True)["problems"][0]
    wrong = damaged(folder, tmp_path / "wrong", lambda own: own["lm_head.weight"][7].neg_())
    assert "lm_head.weight should be a copy" in moeq.verify(wrong, against=tied, quick=True)["problems"][0]


def test_an_expert_that_may_have_died_is_only_a_warning(made, tmp_path):
    folder = damaged(
        made["plain"], tmp_path / "dead", lambda tensors: tensors[f"{EXPERT}.up_proj.weight_scale"].div_(1000)
    )
    result = moeq.verify(folder, quick=True)
    assert result["passed"] and result["warnings"][0].startswith("Expert 2 of layer 1")


def test_a_checkpoint_is_never_its_own_source(made, tmp_path):
    broken = damaged(made["plain"], tmp_path / "broken", times_1000)
    moeq.convert(broken, converted := tmp_path / "converted", format="compressed-tensors")
    for folder, against in [(broken, broken), (converted, None), (converted, broken)]:
        assert moeq.verify(folder, against=against, tokens=TOKENS)["problems"][0].startswith("Expert 2 of layer 1")

    moeq.convert(made["plain"], sound := tmp_path / "sound", format="compressed-tensors")
    for folder, against in [(made["plain"], made["plain"]), (sound, None)]:
        result = moeq.verify(folder, against=against, tokens=TOKENS)
        assert result["passed"] and result["kl"] is None and "without a source" in result["verdict"]["headline"]
        assert not moeq.verify(folder, against=against, tokens=TOKENS, max_kl=1)["passed"]


@pytest.fixture
def hub(source, made, tmp_path):
    with stand_in_hub(tmp_path / "hf") as hub:
        hub.put("maker/model", source)
        hub.put("maker/quantized", made["plain"])
        yield hub


@pytest.mark.parametrize(
    ("card", "found"),
    [
        ("---\nbase_model: maker/model\n---\n", True),
        ("\ufeff---\r\nbase_model:\r\n- maker/model\r\nbase_model_relation: quantized\r\n---\r\n# Mine", True),
        ("---\nbase_model: [maker/model, maker/other]\n---\n", False),
        ("---\nbase_model: maker/model\nbase_model_relation: finetune\n---\n", False),
        ("---\nbase_model: maker/quantized\n---\n", False),
        ("---\nbase_model: maker/gone\n---\n", False),
        ("---\nbase_model: {source}\n---\n", False),
        ("---\nbase_model: [\n---\n", False),
        ("# No metadata", False),
    ],
)
def test_the_source_is_the_cards_base_model(card, found, hub, made, source, tmp_path):
    folder = damaged(made["smoothed"], tmp_path / "theirs", lambda tensors: None)
    (folder / "README.md").write_bytes(card.format(source=source).encode())
    result = moeq.verify(folder, quick=True)
    assert result["passed"] and result["source"] == ("maker/model" if found else None)
    if found:
        moeq.convert(folder, tmp_path / "converted", format="compressed-tensors")
        result = moeq.verify(tmp_path / "converted", tokens=TOKENS)
        assert result["problems"] == [] and result["source"] == "maker/model" and result["kl"] > 0


def test_a_revision_pins_the_source(hub, made, source, tmp_path):
    pinned = hub.put("maker/model", source, ref="release/v1")
    hub.put(
        "maker/model", damaged(source, tmp_path / "later", lambda tensors: swap(tensors, EXPERT, EXPERT[:-1] + "3"))
    )
    for against, passed in [("maker/model", False), ("maker/model@release/v1", True), (f"maker/model@{pinned}", True)]:
        assert moeq.verify(made["plain"], against=against, quick=True)["passed"] == passed
