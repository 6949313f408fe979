"""GPTQ and AWQ checkpoints, built from those formats' definitions and not by moeq's codecs."""

import torch

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def in_words(codes, bits, order=None):
    """Packs the last axis, with the first of `order` lowest."""
    count = 32 // bits
    codes = codes.long().unflatten(-1, (-1, count))[..., order or list(range(count))]
    return (codes << bits * torch.arange(count)).sum(-1)


def integers(weight, bits, group, symmetric, shuffled=False, dtype=torch.float16):
    """Random unsigned codes [N, K], zero points and scales [N, G], each input's group, and the value of it all."""
    rows, columns = weight.shape
    groups = torch.arange(columns) // (group if group > 0 else columns)
    grid = rows, int(groups[-1]) + 1
    groups = groups[torch.randperm(columns)] if shuffled else groups
    codes = torch.randint(0, 2**bits, weight.shape)
    zeros = torch.full(grid, 2 ** (bits - 1)) if symmetric else torch.randint(0, 2**bits, grid)
    scales = ((1 + torch.rand(grid)) * 2.0**-bits * columns**-0.5).to(dtype)
    return codes, zeros, scales, groups, (codes - zeros[:, groups]) * scales.float()[:, groups]


def gptq(bits=4, group_size=64, sym=True, desc_act=False, version=1, dtype=torch.float16, **keys):
    """A `store` for `publish`, and its config. Version 1 takes one from each zero point, a whole word at a time."""

    def store(weight):
        codes, zeros, scales, groups, value = integers(weight, bits, group_size, sym, desc_act, dtype)
        qzeros = in_words(zeros.T, bits) - (version == 1) * in_words(torch.ones_like(zeros.T), bits)
        stored = {"qweight": in_words(codes, bits).T.int(), "qzeros": qzeros.int(), "scales": scales.T}
        return stored | {"g_idx": groups.int()}, value

    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    return store, config | {"checkpoint_format": "gptq" if version == 1 else "gptq_v2"} | keys


def awq(group_size=64, zero_point=True, **keys):
    """A `store` for `publish`, and its config."""

    def store(weight):
        codes, zeros, scales, _, value = integers(weight, 4, group_size, not zero_point)
        qweight, qzeros = (in_words(one.T, 4, AWQ_ORDER).int() for one in (codes, zeros))
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, value

    config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "zero_point": zero_point, "version": "GEMM"}
    return store, config | keys
