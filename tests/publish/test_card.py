"""The model card, and the metadata that it inherits."""

import json
import shlex
import shutil

import pytest
import yaml
from huggingface_hub import ModelCard

import moeq
from moeq.checkpoint.accuracy import Checks
from moeq.checkpoint.location import locate
from moeq.checkpoint.record import ACCURACY, RECIPE, RECORD
from moeq.errors import MoeqError
from tests.support.command import run_moeq
from tests.support.models import tiny_model
from tests.support.tiny import file_bytes
from tests.support.uploads import REPO, SOURCE, edit, verified


def card_of(checkpoint, **flags):
    """As the client's own parser reads it."""
    return ModelCard(moeq.upload(checkpoint, REPO, dry_run=True, **flags)["card"])


@pytest.mark.parametrize("from_the_cache", [False, True])
def test_the_card_names_the_source_its_licence_and_a_recipe_that_works(hub, source, tmp_path, from_the_cache):
    commit = hub.put(SOURCE, source)
    locate(SOURCE).fetch(["model.safetensors"])
    moeq.quantize(locate(SOURCE).folder if from_the_cache else SOURCE, tmp_path / "out", scheme="w4a16", group_size=64)
    moeq.upload(tmp_path / "out", REPO)
    sent = hub.repos[REPO].files
    card = ModelCard(sent["README.md"].decode())
    assert (card.data.base_model, card.data.base_model_relation, card.data.license) == (
        SOURCE,
        "quantized",
        "apache-2.0",
    )
    assert f"vllm serve {REPO}" in card.text and "Accuracy has not been measured" in card.text
    assert sent["LICENSE"] == b"Some terms.\n"
    assert yaml.safe_load(card.text.partition("```yaml")[2].partition("```")[0]) == yaml.safe_load(sent[RECIPE])

    assert f"moeq quantize {SOURCE} --revision {commit} --recipe {RECIPE}" in card.text
    moeq.quantize(SOURCE, tmp_path / "again", revision=commit, recipe=locate(REPO).folder / RECIPE)
    assert file_bytes(tmp_path / "again")["model.safetensors"] == sent["model.safetensors"]
    result = moeq.verify(REPO, quick=True)
    assert result["passed"] and result["source"] == SOURCE


def test_the_accuracy_is_what_verify_measured(hub, tmp_path):
    tiny_model("qwen3_moe", tmp_path / "source", layers=1, tokenizer=True)
    moeq.quantize(tmp_path / "source", tmp_path / "out", scheme="mxfp4")
    result = moeq.verify(tmp_path / "out", tokens=64)
    text = card_of(tmp_path / "out").text
    assert result["kl"] > 0 and f"| {result['kl']:.4g} |" in text and f"| {result['top1_agreement']:.2%} |" in text
    assert "on 64 tokens" in text and "It passed." in text and "itself quantized" not in text


def test_figures_against_another_copy_and_a_pass_before_a_failure_stay_off_the_card(hub, tmp_path):
    tiny_model("qwen3_moe", tmp_path / "source", layers=1, tokenizer=True)
    out = tmp_path / "out"
    moeq.quantize(tmp_path / "source", out, scheme="mxfp4")
    moeq.verify(out, against=shutil.copytree(out, tmp_path / "copy"), tokens=64)
    assert "has not been measured" in card_of(out).text

    assert moeq.verify(out, tokens=64)["passed"] and not moeq.verify(out, tokens=64, max_kl=1e-9)["passed"]
    with pytest.raises(MoeqError, match="--force"):
        card_of(out)
    text = card_of(out, force=True).text
    assert "It passed" not in text and "It failed a check" in text


def test_the_card_shows_the_worst_of_several_texts_and_of_their_windows(hub, tmp_path):
    tiny_model("qwen3_moe", tmp_path / "source", layers=1, tokenizer=True)
    moeq.quantize(tmp_path / "source", out := tmp_path / "out", scheme="mxfp4")
    secret = ["Some confidential words that fill all of the windows. " * 4]
    texts = moeq.verify(out, text=["default", secret], tokens=128, sequence_length=16)["texts"]
    text = card_of(out).text
    assert "Of the 2 texts" in text and f"per token | {max(one['kl'] for one in texts):.4g} |" in text
    assert f"16 stretches of text | {max(one['kl_worst_window'] for one in texts):.4g} |" in text
    assert "confidential" not in text


@pytest.mark.parametrize(
    ("gate", "met", "missed"), [("max_kl", 0.1, 0.01), ("max_kl_p99", 0.1, 0.01), ("min_top1", 0.01, 0.1)]
)
def test_an_earlier_pass_is_no_pass_of_a_stricter_gate(hub, source, tmp_path, gate, met, missed):
    moeq.quantize(source, out := tmp_path / "out", recipe={"scheme": "fp8", gate: met})
    verified(out)
    assert "It passed." in card_of(out).text
    moeq.quantize(source, out, recipe={"scheme": "fp8", gate: missed})
    assert "It passed." not in card_of(out).text and f"miss the recipe's `{gate}: {missed}`" in card_of(out).text


def test_figures_from_a_quantized_source_say_so(hub, tmp_path):
    tiny_model("qwen3_moe", tmp_path / "source", layers=1, tokenizer=True)
    moeq.quantize(tmp_path / "source", tmp_path / "once", scheme="mxfp4")
    moeq.quantize(tmp_path / "once", tmp_path / "twice", scheme="mxfp4")
    assert moeq.verify(tmp_path / "twice", tokens=64)["kl"] == 0
    assert "The source is itself quantized" in card_of(tmp_path / "twice").text


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"failure": Checks(whole_model=True, max_kl=0.01)}, "failed a check:** `moeq verify --max-kl 0.01`"),
        ({"weights_only": True}, "the weights alone"),
        ({"on_calibration_text": True}, "calibrated on this same text"),
        ({"perplexity": None}, "| Perplexity | not finite |"),
    ],
)
def test_the_card_does_not_flatter(hub, checkpoint, changes, said):
    verified(checkpoint)
    assert said not in card_of(checkpoint).text
    verified(checkpoint, **changes)
    assert said in card_of(checkpoint, force=True).text


def test_figures_do_not_outlive_the_bytes_that_they_describe(hub, checkpoint):
    verified(checkpoint)
    edit(checkpoint / "config.json", num_experts_per_tok=1)
    result = moeq.upload(checkpoint, REPO)
    assert "has not been measured" in result["card"] and ACCURACY not in hub.repos[REPO].files


def test_published_figures_stand_for_the_published_files(hub, checkpoint):
    edit(checkpoint / "config.json", _name_or_path="runs/final")
    (checkpoint / "acme_preprocessing.py").write_text("")
    verified(checkpoint)
    moeq.upload(checkpoint, REPO)
    assert b"acme" not in hub.repos[REPO].files[ACCURACY] and "| 0.0625 |" in card_of(REPO).text


def test_a_damaged_accuracy_file_is_named(hub, checkpoint):
    verified(checkpoint)
    edit(checkpoint / ACCURACY, kl="low")
    with pytest.raises(MoeqError, match=f"{ACCURACY} is not as"):
        card_of(checkpoint)


def test_the_command_has_the_tensor_parallel_size_that_was_asked_for(hub, source, tmp_path):
    moeq.quantize(source, tmp_path / "out", scheme="fp8-channel", engine="vllm", tp=2)
    commands = [line for line in card_of(tmp_path / "out").text.splitlines() if "vllm serve" in line]
    assert commands and all("--tensor-parallel-size 2" in command for command in commands)


def test_a_kernel_ready_card_says_how_to_serve_it(hub, source, tmp_path):
    moeq.quantize(source, tmp_path / "out", scheme="mxfp4", target="rocm")
    text = card_of(tmp_path / "out").text
    assert f"moeq convert {REPO} -o tiny-fp8-vllm --engine vllm" in text and "import moeq.hf" in text
    assert f"vllm serve {REPO}" in text and "Install moeq" in text and "refuse kernel-ready" not in text
    assert "**As served:** vllm on MI355 computes mxfp4 with MXFP8 activations." in text


@pytest.mark.parametrize(
    ("flags", "said", "is_as_made_for"),
    [
        ({}, "for mxfp4 with MXFP8 activations, simulating vllm on MI355.", True),
        ({"engine": "atom"}, "for mxfp4 with MXFP4 activations, simulating atom on MI355.", False),
        ({"weights_only": True}, "the error of the weights alone.", False),
    ],
)
def test_figures_name_their_arithmetic_and_the_command_that_gives_them(
    hub, tmp_path, capsys, flags, said, is_as_made_for
):
    source, out = tmp_path / "source", tmp_path / "out"
    tiny_model("qwen3_moe", source, layers=1, hidden=256, intermediate=256, experts=2, tokenizer=True)
    moeq.quantize(source, out, scheme="mxfp4", engine="vllm", target="rocm")
    kl = moeq.verify(out, tokens=64, **flags)["kl"]
    text = card_of(out).text
    assert said in text and f"| {kl:.4g} |" in text
    assert ("not measured as vllm serves it on MI355" not in text) == is_as_made_for

    command = next(line for line in text.splitlines() if line.startswith("moeq verify"))
    words = [{REPO: out, "SOURCE": source}.get(word, word) for word in shlex.split(command)[1:]]
    assert json.loads(run_moeq(capsys, *words, "--tokens", "64", "--json")[1])["kl"] == kl


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_the_sources_card_as_editors_save_it(hub, checkpoint, encoding):
    top = "\r\n---\r\nLicense: other\r\nlicense_name: née-1.0\r\nlanguage: [no, en]\r\n---\r\n"
    (checkpoint / "README.md").write_bytes(top.encode(encoding))
    data = card_of(checkpoint).data
    assert (data.license, data.license_name, data.language) == ("other", "née-1.0", ["no", "en"])


@pytest.mark.parametrize(("line", "library"), [("library_name: vllm", "vllm"), ("license: mit", "transformers")])
def test_the_card_names_a_library(hub, checkpoint, line, library):
    (checkpoint / "README.md").write_text(f"---\n{line}\n---\n")
    assert card_of(checkpoint).data.library_name == library


@pytest.mark.parametrize(
    ("link", "kept"), [("https://example.org/terms", True), ("LICENSE", True), ("/home/me/terms.txt", False)]
)
def test_a_licence_link_is_kept_only_if_readers_can_follow_it(hub, checkpoint, link, kept):
    (checkpoint / "README.md").write_text(f"---\nlicense: other\nlicense_link: {link}\n---\n")
    assert (link in card_of(checkpoint).content) == kept


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (f"a: &a {'x' * 40_000}\nlanguage: [{'*a, ' * 10_000}]", "more than 16 YAML aliases"),
        ("\n".join(["k0: &k0 {a: b}", *(f"k{n + 1}: &k{n + 1} {{<<: [*k{n}, *k{n}]}}" for n in range(60))]), "aliases"),
        (f"a: {'[' * 80_000}", "nested more than 16"),
        (f"a: {'x' * 200_000}", "over the limit of 200,000"),
        ("- a list", "not valid YAML metadata"),
        ("1: a number as a key", "not valid YAML metadata"),
    ],
    ids=["aliases", "merges", "brackets", "length", "list", "number"],
)
def test_metadata_past_a_limit_is_refused(hub, checkpoint, metadata, message):
    (checkpoint / "README.md").write_text(f"---\n{metadata}\n---\n")
    with pytest.raises(MoeqError, match=message):
        card_of(checkpoint)


def test_a_card_in_another_encoding_is_named(hub, checkpoint):
    (checkpoint / "README.md").write_text("---\nlicense: mit\n---\n", "utf-16")
    with pytest.raises(MoeqError, match=r"README\.md is not UTF-8"):
        card_of(checkpoint)


def test_a_licence_that_is_absent_or_unreadable_is_not_made_up(hub, checkpoint, caplog):
    (checkpoint / "README.md").write_text("---\nlicense: [mit\n---\n")
    with pytest.raises(MoeqError, match=r"README\.md is not valid YAML"):
        card_of(checkpoint)
    (checkpoint / "README.md").unlink()
    card = card_of(checkpoint)
    assert card.data.license is None and "names no licence" in card.text and "will name no licence" in caplog.text


def test_users_text_stays_text(hub, checkpoint):
    verified(checkpoint, text="<img src=x>\n# [a](b).txt")
    edit(checkpoint / RECORD, source="maker/tiny", revision="a; echo ```")
    text = card_of(checkpoint).text
    assert r"\<img src=x\> \# \[a\](b).txt" in text
    assert shlex.split(text.partition("````sh\n")[2].partition("\n")[0])[4] == "a; echo ```"


def test_the_card_says_what_is_quantized_beside_the_experts(hub, checkpoint, tmp_path):
    assert "\n- All other weights: not quantized\n- KV cache: not quantized\n" in card_of(checkpoint).text
    tiny_model("qwen2_moe", tmp_path / "source", tokenizer=True, mlp_only_layers=[0])
    flags = {"scheme": "mxfp4", "dense": "fp8-channel", "kv_cache": "fp8", "calibration_tokens": 64}
    moeq.quantize(tmp_path / "source", tmp_path / "out", **flags)
    assert moeq.verify(tmp_path / "out", tokens=64)["passed"]
    text = card_of(tmp_path / "out").text
    for line in [
        "- Attention: fp8-channel in 8 modules",
        "- Dense MLPs: fp8-channel in 3 modules",
        "- Shared experts: fp8-channel in 3 modules",
        "- KV cache: fp8 per tensor; scales in 4 tensors (k, v)",
    ]:
        assert line in text.splitlines()
    assert "other linears in fp8-channel with FP8 activations, and an FP8 KV cache" in text
