"""The logits that a vLLM engine in this process computes, before any sampling."""

import torch
from vllm import SamplingParams


def served_logits(llm, prompt, new_tokens=1):
    """Generate greedily, and return the tokens that the model read, and its logits [tokens, vocabulary] after each."""
    (model,) = llm.apply_model(lambda model: model)
    compute_logits, calls = model.compute_logits, []

    def recorded(hidden_states):
        logits = compute_logits(hidden_states)
        calls.append(logits.float().cpu().clone())
        return logits

    model.compute_logits = recorded
    greedy = SamplingParams(temperature=0, max_tokens=new_tokens, prompt_logprobs=0, ignore_eos=True, detokenize=False)
    (result,) = llm.generate([{"prompt_token_ids": prompt}], greedy, use_tqdm=False)
    del model.compute_logits
    # The first step computes the last token's logits to sample from, and then all the prompt's for their logprobs.
    _, of_prompt, *of_decode_steps = calls
    logits = torch.cat([of_prompt, *(step[:1] for step in of_decode_steps[: new_tokens - 1])])
    return [*prompt, *result.outputs[0].token_ids[:-1]], logits
