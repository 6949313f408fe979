"""What is published about a checkpoint: the model card, and small files with no local path in them."""

import json
import shlex
from dataclasses import replace

import pytest
import yaml
from huggingface_hub import ModelCard

import moeq
from moeq.checkpoint.location import locate
from moeq.checkpoint.record import ACCURACY, RECIPE, RECORD, read_record
from moeq.errors import MoeqError
from tests.models import tiny_model
from tests.tiny import file_bytes

REPO, SOURCE = "me/tiny-fp8", "maker/tiny-moe"


def card_of(checkpoint):
    """As the client's own parser reads it."""
    return ModelCard(moeq.upload(checkpoint, REPO, dry_run=True)["card"])


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def measured(checkpoint, **changes):
    figures = {"crc32": read_record(checkpoint).shards, "passed": True, "text": "a.txt", "tokens": 4096, "kl": 0.0625}
    (checkpoint / ACCURACY).write_text(json.dumps(figures | changes))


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
    verified = moeq.verify(REPO, quick=True)
    assert verified["passed"] and verified["source"] == SOURCE


def test_the_accuracy_is_what_verify_measured(hub, tmp_path):
    tiny_model("qwen3_moe", tmp_path / "source", layers=1, tokenizer=True)
    moeq.quantize(tmp_path / "source", tmp_path / "out", scheme="mxfp4")
    result = moeq.verify(tmp_path / "out", tokens=64)
    text = card_of(tmp_path / "out").text
    assert result["kl"] > 0 and f"| {result['kl']:.4g} |" in text and f"| {result['top1_agreement']:.2%} |" in text
    assert "on 64 tokens" in text and "It passed." in text


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"passed": False}, "It failed that check"),
        ({"weights_only": True}, "the weights alone"),
        ({"perplexity": None}, "| Perplexity | not finite |"),
        ({"crc32": {"model.safetensors": "0"}}, "has not been measured"),
    ],
)
def test_the_card_does_not_flatter(hub, checkpoint, changes, said):
    measured(checkpoint)
    assert said not in card_of(checkpoint).text
    measured(checkpoint, **changes)
    assert said in card_of(checkpoint).text


def test_a_damaged_accuracy_file_is_named(hub, checkpoint):
    measured(checkpoint, kl="low")
    with pytest.raises(MoeqError, match=f"{ACCURACY} is not as"):
        card_of(checkpoint)


def test_a_kernel_ready_card_says_how_to_serve_it(hub, source, tmp_path):
    moeq.quantize(source, tmp_path / "out", scheme="mxfp4", target="rocm")
    text = card_of(tmp_path / "out").text
    assert f"moeq convert {REPO} -o tiny-fp8-vllm --engine vllm" in text and "import moeq.hf" in text
    assert f"vllm serve {REPO}" not in text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_sources_card_as_editors_save_it(hub, checkpoint, encoding):
    top = "\r\n---\r\nLicense: other\r\nlicense_name: née-1.0\r\nlanguage: [no, en]\r\n---\r\n"
    (checkpoint / "README.md").write_bytes(top.encode(encoding))
    data = card_of(checkpoint).data
    assert (data.license, data.license_name, data.language) == ("other", "née-1.0", ["no", "en"])


def test_a_licence_that_is_absent_or_unreadable_is_not_made_up(hub, checkpoint, caplog):
    (checkpoint / "README.md").write_text("---\nlicense: [mit\n---\n")
    with pytest.raises(MoeqError, match=r"README\.md is not valid YAML"):
        card_of(checkpoint)
    (checkpoint / "README.md").unlink()
    card = card_of(checkpoint)
    assert card.data.license is None and "names no licence" in card.text and "will name no licence" in caplog.text


def test_users_text_stays_text(hub, checkpoint):
    measured(checkpoint, text="<img src=x>\n# [a](b).txt")
    edit(checkpoint / RECORD, source="maker/tiny", revision="a; echo ```")
    text = card_of(checkpoint).text
    assert r"\<img src=x\> \# \[a\](b).txt" in text
    assert shlex.split(text.partition("````sh\n")[2].partition("\n")[0])[4] == "a; echo ```"


def test_no_request_holds_a_local_path(hub, checkpoint, source, tmp_path, caplog):
    record, text = read_record(checkpoint), str(tmp_path / "texts" / "mine.txt")
    (checkpoint / RECORD).write_bytes(replace(record, recipe=record.recipe | {"calibration": text}).to_bytes())
    measured(checkpoint, text=text)
    edit(checkpoint / "config.json", _name_or_path="runs/final", vision_config={"weights": str(source)})
    edit(checkpoint / "tokenizer_config.json", vocab_file=str(source / "vocab"), pad_token="/pad/token")
    (checkpoint / "train.log").write_text(f"Saved to {source}")
    moeq.upload(checkpoint, REPO)

    sent = hub.repos[REPO].files
    everything = b"".join([*sent.values(), *(repr(request).encode() for request in hub.requests)])
    assert not any(part.encode() in everything for part in (str(tmp_path.parent), "runs/final", "my model"))
    assert json.loads(sent["tokenizer_config.json"]) == {
        "eos_token": "</s>",
        "vocab_file": None,
        "pad_token": "/pad/token",
    }
    assert "train.log" not in sent and "Leaving out train.log" in caplog.text
    card = ModelCard(sent["README.md"].decode())
    assert card.data.base_model is None and "mine.txt" in card.text and "text is not published" in card.text


def test_a_path_in_a_file_that_the_model_needs_is_refused(hub, checkpoint, source):
    (checkpoint / "modeling.py").write_text(f"ROOT = '{source}'")
    with pytest.raises(MoeqError, match=r"modeling\.py holds the local path"):
        moeq.upload(checkpoint, REPO)
    assert not hub.requests
