"""A team's own card, around moeq's sections."""

import pytest
from huggingface_hub import ModelCard

import moeq
from moeq.errors import MoeqError
from tests.support.stand_in_hub import TOKEN
from tests.support.uploads import REPO, WRITES, verified

CARD = """---
language: no
tags: [chat]
datasets: [me/chats]
base_model: me/tuned
base_model_relation: finetune
---
# Our model

It costs $5 and keeps {{ braces }} and *stars*.

<!-- moeq -->

## Contact
"""


@pytest.fixture
def card_from(hub, checkpoint, tmp_path):
    def upload(data):
        (tmp_path / "card.md").write_bytes(data.encode() if isinstance(data, str) else data)
        moeq.upload(checkpoint, REPO, card=tmp_path / "card.md")
        return hub.repos[REPO].files["README.md"].decode()

    return upload


def test_the_figures_go_where_the_card_says_and_its_text_stays_as_it_is(card_from, checkpoint):
    verified(checkpoint)
    card = ModelCard(card_from(CARD))
    before, _, sections = card.text.partition("<!-- moeq -->")
    assert before.strip() == "# Our model\n\nIt costs $5 and keeps {{ braces }} and *stars*."
    assert "| 0.0625 |" in sections and sections.endswith("<!-- /moeq -->\n\n## Contact\n")
    assert card.data.to_dict() == {
        "base_model": "me/tuned",
        "base_model_relation": "quantized",
        "datasets": ["me/chats"],
        "language": "no",
        "library_name": "transformers",
        "license": "apache-2.0",
        "tags": ["moeq", "moe", "fp8-channel", "chat"],
    }


def test_with_no_mark_they_go_at_the_end(card_from):
    text = ModelCard(card_from("---\nlicense: mit\n---\nOurs.")).text
    assert text.strip().startswith("Ours.\n\n<!-- moeq -->") and "source's licence applies: `apache-2.0`" in text


@pytest.mark.parametrize(
    "data", [CARD.encode("utf-8-sig"), CARD.replace("\n", "\r\n"), CARD.replace("<!-- moeq -->", " <!--MOEQ--> ")]
)
def test_a_card_is_read_as_people_save_it(card_from, data):
    assert card_from(data) == card_from(CARD)


def test_a_published_card_given_again_gets_the_new_figures(card_from, checkpoint):
    verified(checkpoint, kl=0.125)
    published = card_from(CARD)
    verified(checkpoint, kl=0.25)
    assert (
        card_from(published.replace("- fp8-channel", "- mxfp4"))
        == published.replace("| 0.125 |", "| 0.25 |")
        != published
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (" \n", "is empty"),
        (CARD + "<!-- moeq -->", "only once"),
        ("<!-- /moeq -->", "only once"),
        ("---\n: [\n---\n", "not valid YAML"),
        ("---\nlicense: My Own\n---\n", "must be one of"),
        (CARD.encode("utf-16"), "not UTF-8"),
        (f"Log in with {TOKEN}", "holds an access token"),
    ],
)
def test_a_bad_card_is_refused_before_anything_is_sent(hub, card_from, data, message):
    with pytest.raises(MoeqError, match=message):
        card_from(data)
    assert not hub.seen(WRITES)


def test_a_missing_card_is_refused(hub, checkpoint, tmp_path):
    with pytest.raises(MoeqError, match=r"gone\.md"):
        moeq.upload(checkpoint, REPO, card=tmp_path / "gone.md")
