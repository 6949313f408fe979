"""Plain torch for the compiled ops of vLLM's CPU build: paged attention, and the bookkeeping of a batch."""

from itertools import pairwise

import torch


def _requests(idx_mapping, query_start_loc):
    """Each request's place in the batch, its place in the runner's state, and the slice of its tokens."""
    spans = pairwise(query_start_loc.tolist())
    for row, (state, span) in enumerate(zip(idx_mapping.tolist(), spans, strict=False)):
        yield row, state, slice(*span)


def _positions(first, tokens):
    return first + torch.arange(tokens.stop - tokens.start)


def cpu_attn_get_scheduler_metadata(**_):
    return None


def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, isa, **_):
    rows = (slots >= 0).nonzero()[:, 0]
    blocks, places = slots[rows] // key_cache.shape[2], slots[rows] % key_cache.shape[2]
    key_cache[blocks, :, places], value_cache[blocks, :, places] = key[rows], value[rows]


def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, sliding_window, block_table, s_aux, **more
):
    assert more["causal"] and not more["softcap"] and more["alibi_slopes"] is None and more["kv_cache_dtype"] == "auto"
    for row, _, tokens in _requests(torch.arange(len(seq_lens)), query_start_loc):
        length, heads = int(seq_lens[row]), query.shape[1]
        blocks = block_table[row, : -(-length // key_cache.shape[2])]
        keys, values = (
            cache[blocks]
            .transpose(0, 1)
            .flatten(1, 2)[:, :length]
            .repeat_interleave(heads // cache.shape[1], 0)
            .float()
            for cache in (key_cache, value_cache)
        )
        distance = _positions(length - len(query[tokens]), tokens)[:, None] - torch.arange(length)
        hidden = (distance < 0) | (distance >= (sliding_window if sliding_window > 0 else length))
        scores = (query[tokens].transpose(0, 1).float() @ keys.mT * scale).masked_fill(hidden, -torch.inf)
        sinks = torch.full((heads,), -torch.inf) if s_aux is None else s_aux.float()
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(distance), 1)], -1)
        output[tokens] = (scores.softmax(-1)[..., :-1] @ values).transpose(0, 1)


def gather_block_table_cpu(block_table, output, idx_mapping, num_blocks, num_rows):
    for row, state in enumerate(idx_mapping.tolist()):
        output[row, : num_blocks[state]] = block_table[state, : num_blocks[state]]


def compute_slot_mapping_cpu(block_table, slots, idx_mapping, query_start_loc, positions, block_size, enabled, padding):
    slots.fill_(padding)
    for _, state, tokens in _requests(idx_mapping, query_start_loc) if enabled else ():
        places = positions[tokens]
        slots[tokens] = block_table[state, places // block_size] * block_size + places % block_size


def prepare_prefill_inputs_cpu(input_ids, next_tokens, idx_mapping, query_start_loc, token_ids, prefill_len, computed):
    for _, state, tokens in _requests(idx_mapping, query_start_loc):
        if computed[state] < prefill_len[state]:
            input_ids[tokens] = token_ids[state, _positions(computed[state], tokens)]


def prepare_pos_seq_lens_cpu(idx_mapping, query_start_loc, computed, positions, seq_lens):
    seq_lens.zero_()
    for row, state, tokens in _requests(idx_mapping, query_start_loc):
        positions[tokens] = _positions(computed[state], tokens)
        seq_lens[row] = positions[tokens.stop - 1] + 1


def combine_sampled_and_draft_tokens_cpu(
    input_ids, idx_mapping, last_sampled, query_start_loc, seq_lens, prefill_len, *_
):
    for row, state, tokens in _requests(idx_mapping, query_start_loc):
        if seq_lens[row] > prefill_len[state]:
            input_ids[tokens] = int(last_sampled[state])
    return query_start_loc[1 : len(idx_mapping) + 1].long() - 1


def post_update_cpu(
    idx_mapping, computed, last_sampled, counts, sampled, num_sampled, _, query_start_loc, ids, lengths
):
    for row, state, tokens in _requests(idx_mapping, query_start_loc):
        computed[state] += tokens.stop - tokens.start
        if num_sampled[row]:
            last_sampled[state] = ids[state, lengths[state]] = int(sampled[row, 0])
            lengths[state] += 1


def get_prompt_logprobs_token_ids_cpu(num_tokens, query_start_loc, idx_mapping, computed, token_ids):
    following = torch.zeros(num_tokens, dtype=torch.int64)
    for _, state, tokens in _requests(idx_mapping, query_start_loc):
        following[tokens] = token_ids[state, _positions(computed[state] + 1, tokens)].long()
    return following


def gumbel_sample_cpu(logits, *_):
    """Greedy, whatever the temperature."""
    return logits.argmax(-1)


OPS = [function for name, function in list(globals().items()) if "cpu" in name]
