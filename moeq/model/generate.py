"""Text from a checkpoint: the quickest sign that it is still a language model."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import TextStreamer

from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError
from moeq.model.coroutine import Coroutine, pause
from moeq.model.pretrained import load_pretrained
from moeq.model.skeleton import check_tokens, model_class, plain_config, quiet, unsupported_on_failure
from moeq.model.tokenizer import load_tokenizer


class _Streamer(TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        pause(text)


def generate(
    checkpoint: str | Path,
    prompt: str,
    max_new_tokens: int = 64,
    device: str = "cpu",
    revision: str | None = None,
) -> Iterator[str]:
    """The greedy answer to `prompt`, in pieces as they come. It goes through the chat template, if there is one."""
    if max_new_tokens < 1:
        raise MoeqError(f"Cannot generate {max_new_tokens} tokens. Ask for at least one.")
    opened = Checkpoint.open(checkpoint, revision)
    tokenizer = load_tokenizer(opened)
    ids = _prompt_ids(prompt, tokenizer, opened).to(device)
    kind, config = model_class(plain_config(opened))
    with quiet(), unsupported_on_failure(opened, "load"):
        # Few CPUs multiply bf16 as fast as float32.
        dtype = torch.float32 if device == "cpu" else "auto"
        model = load_pretrained(kind, opened, config, experts_device=device, dtype=dtype).to(device)
    check_tokens(opened, model, ids)

    def run() -> None:
        streamer = _Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        greedy = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "max_new_tokens": max_new_tokens}
        model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), streamer=streamer, **greedy)

    answer = Coroutine(run)
    try:
        while True:
            with quiet(), unsupported_on_failure(opened, "run"):
                piece = answer.resume()
            if piece is None:
                return
            if piece:
                yield piece
    finally:
        answer.close()


def _prompt_ids(prompt: str, tokenizer: Any, checkpoint: Checkpoint) -> torch.Tensor:
    """[1, length]"""
    if not prompt.strip():
        raise MoeqError("The prompt is empty. Give some text to answer.")
    text = prompt.encode(errors="replace").decode()  # bytes that the shell could not decode
    if tokenizer.chat_template:
        try:
            chat = [{"role": "user", "content": text}]
            text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        except TemplateError as error:
            raise MoeqError(f"The chat template of {checkpoint.location.model} fails: {error}. Restore it.") from None
    return torch.tensor([tokenizer.encode(text, add_special_tokens=not tokenizer.chat_template)])
