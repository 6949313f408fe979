import pytest
import torch
import transformers

from moeq.errors import MoeqError
from moeq.model.generate import generate
from tests.models import tiny_model


@pytest.mark.parametrize("templated", [True, False])
def test_the_answer_is_the_greedy_one(templated, tmp_path):
    model = tiny_model("granitemoe", tmp_path, dtype=torch.float32, tokenizer=True)
    transformers.GenerationConfig(do_sample=True, temperature=5.0, repetition_penalty=9.0).save_pretrained(tmp_path)
    if not templated:
        (tmp_path / "chat_template.jinja").unlink()
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    ids = tokenizer.encode("user: Why? {{ 1 }}\n" if templated else "Why? {{ 1 }}")
    for _ in range(12):
        ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    answer = "".join(generate(tmp_path, "Why? {{ 1 }}", 12, "cpu"))
    assert answer == tokenizer.decode(ids[-12:], skip_special_tokens=True) != ""


@pytest.mark.parametrize(("prompt", "tokens", "cause"), [(" ", 5, "prompt is empty"), ("Hi", 0, "at least one")])
def test_bad_requests_are_refused(prompt, tokens, cause, tmp_path):
    tiny_model("granitemoe", tmp_path, tokenizer=True)
    with pytest.raises(MoeqError, match=cause):
        next(generate(tmp_path, prompt, tokens, "cpu"))
