"""A model that smoothing has something to mend in."""

import torch

from tests.support.models import tiny_model


@torch.no_grad()
def with_outlier_channels(folder, model_type="qwen2_moe", **settings):
    """Save a model whose experts read one input channel in 16 at many times the others' size, and return its folder."""
    model = tiny_model(model_type, folder, experts=4, tokenizer=True, **settings)
    for layer in model.model.layers:
        layer.post_attention_layernorm.weight[::16] *= 12
        for name, weight in layer.mlp.named_parameters():
            if "down_proj" not in name:
                weight[..., ::16] /= 12
    model.save_pretrained(folder)
    return folder
