import pytest
import torch
import transformers

from moeq.errors import MoeqError
from moeq.integrations.generate import _stream, generate
from tests.support.models import tiny_model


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


@pytest.mark.parametrize(
    ("prompt", "tokens", "cause"), [(" ", 5, "prompt is empty"), ("Hi", 0, "at least one"), ("\udce9", 5, "UTF-8")]
)
def test_bad_requests_are_refused(prompt, tokens, cause, tmp_path):
    tiny_model("granitemoe", tmp_path, tokenizer=True)
    with pytest.raises(MoeqError, match=cause):
        next(generate(tmp_path, prompt, tokens, "cpu"))


def test_a_template_that_loops_over_parts_gets_the_prompt(tmp_path):
    tiny_model("granitemoe", tmp_path, tokenizer=True)
    expected = "".join(generate(tmp_path, "Why?", 8))
    template = tmp_path / "chat_template.jinja"
    template.write_text("{% for m in messages %}user: {% for p in m.content %}{{ p.text }}{% endfor %}\n\n{% endfor %}")
    assert "".join(generate(tmp_path, "Why?", 8)) == expected
    template.write_text("user: ")
    with pytest.raises(MoeqError, match="prints none of the content"):
        next(generate(tmp_path, "Why?"))


def test_the_answer_ends_at_the_tokenizers_eos(tmp_path):
    model = tiny_model("granitemoe", tmp_path, dtype=torch.float32, tokenizer=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    first = int(model(torch.tensor([tokenizer.encode("user: Why?\n")])).logits[0, -1].argmax())
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(first)
    forward = []
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: forward.append(type(module))):
        assert len(list(_stream(model, tokenizer, torch.tensor([tokenizer.encode("user: Why?\n")]), 12))) <= 1
    assert forward.count(type(model)) == 1


def test_an_error_reaches_the_reader_and_a_reader_who_leaves_stops_the_model(tmp_path):
    model = tiny_model("granitemoe", tmp_path, tokenizer=True)
    tokenizer, steps = transformers.AutoTokenizer.from_pretrained(tmp_path), []
    with pytest.raises(IndexError):
        list(_stream(model, tokenizer, torch.tensor([[10**6]]), 5))
    model.generation_config.eos_token_id = tokenizer.eos_token = None
    model.register_forward_hook(lambda *_: steps.append(1))
    tokenizer.decode = lambda ids, **_: "word " * len(ids)
    answer = _stream(model, tokenizer, torch.tensor([[5]]), 500)
    assert next(answer) == "word "
    answer.close()
    assert len(steps) < 500
