"""Text generation from a checkpoint, which is the quickest sign that it is still a language model."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
from transformers import TextIteratorStreamer

from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError, RunError
from moeq.integrations.transformers_loader import load_pretrained
from moeq.modeling.adapter import quiet
from moeq.modeling.config import language_model_class, plain_config
from moeq.modeling.failures import unsupported_on_failure
from moeq.modeling.meta_model import check_tokens
from moeq.modeling.text.chat import Chat, TemplateFailed, render
from moeq.modeling.text.tokenizer import load_tokenizer
from moeq.modeling.text.windows import encode


def generate(
    checkpoint: str | Path,
    prompt: str,
    max_new_tokens: int = 64,
    device: str = "cpu",
    revision: str | None = None,
) -> Iterator[str]:
    """Yield the greedy answer to `prompt` in pieces, as they come.

    The prompt goes through the chat template, if there is one.
    """
    if max_new_tokens < 1:
        raise MoeqError(f"Cannot generate {max_new_tokens} tokens. Ask for at least one.")
    opened = Checkpoint.open(checkpoint, revision)
    tokenizer = load_tokenizer(opened)
    ids = torch.tensor([_prompt_ids(prompt, tokenizer, opened)], device=device)
    model_class, config = language_model_class(plain_config(opened))
    with quiet(), unsupported_on_failure(opened, "load"):
        # Few CPUs multiply bf16 as fast as float32.
        dtype = torch.float32 if device == "cpu" else "auto"
        model = load_pretrained(model_class, opened, config, experts_device=device, dtype=dtype).to(device)
    check_tokens(opened, model, ids)
    with unsupported_on_failure(opened, "run", RunError):
        yield from _stream(model, tokenizer, ids, max_new_tokens)


def _prompt_ids(prompt: str, tokenizer: Any, checkpoint: Checkpoint) -> list[int]:
    if not prompt.strip():
        raise MoeqError("The prompt is empty. Give some text to answer.")
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise MoeqError("The prompt is not UTF-8 text. Check the terminal's encoding.") from None
    if not tokenizer.chat_template:
        return encode(prompt, tokenizer, templated=False)
    try:
        chat = Chat([{"role": "user", "content": prompt}])
        rendered = render(chat, tokenizer, datetime.now(), add_generation_prompt=True)
        if rendered.left_out:
            raise TemplateFailed("it prints only a part of the prompt")
    except TemplateFailed as error:
        raise MoeqError(f"The chat template of {checkpoint.location.model} fails: {error}. Restore it.") from None
    return encode(rendered.text, tokenizer, templated=True)


def _stream(model: Any, tokenizer: Any, ids: torch.Tensor, max_new_tokens: int) -> Iterator[str]:
    """Yield the pieces of the answer, from a thread that stops when the caller stops reading."""
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    stop = threading.Event()

    def run() -> None:
        try:
            with quiet():
                model.generate(
                    input_ids=ids,
                    attention_mask=torch.ones_like(ids),
                    max_new_tokens=max_new_tokens,
                    do_sample=False,
                    num_beams=1,
                    repetition_penalty=1.0,
                    eos_token_id=_end_tokens(model, tokenizer) or None,
                    stopping_criteria=[lambda *_, **__: stop.is_set()],
                    streamer=streamer,
                )
        finally:
            streamer.end()

    with ThreadPoolExecutor(1) as pool:
        finished = pool.submit(run)
        try:
            yield from filter(None, streamer)
        finally:
            stop.set()
        finished.result()


def _end_tokens(model: Any, tokenizer: Any) -> list[int]:
    """Return the tokens that end an answer.

    Engines add the tokenizer's, which a fine-tune's configs often lack.
    """
    configured = model.generation_config.eos_token_id
    tokens = configured if isinstance(configured, list) else [configured]
    return [token for token in [*tokens, tokenizer.eos_token_id] if token is not None]
