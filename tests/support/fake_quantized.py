"""transformers' own forward with fake quantization that is written by hand, from a checkpoint's raw tensors."""

import torch
import transformers

from tests.support.tiny import load_all


def to_fp8(x, scale):
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def load_source(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def fake_quantized(source, folder, activations=True):
    """The source with the FP8 linears of `folder`, which is in compressed-tensors. Its experts stay the source's."""
    model, tensors = load_source(source), load_all(folder)
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and f"{name}.weight_scale" in tensors:
            module.weight.copy_(tensors[f"{name}.weight"].float() * tensors[f"{name}.weight_scale"].float())

            def round_input(_, args, static=tensors.get(f"{name}.input_scale")):  # noqa: B008
                return to_fp8(args[0], args[0].abs().amax(-1, keepdim=True) / 448 if static is None else static.float())

            if activations:
                module.register_forward_pre_hook(round_input)
    return model


def fp8_cache(model, folder):
    """A cache that rounds what it stores, under the scales of `folder`."""
    tensors = load_all(folder)

    class Rounding(transformers.DynamicCache):
        def update(self, keys, values, layer, *args, **kwargs):
            k_scale, v_scale = (tensors[f"model.layers.{layer}.self_attn.{one}_scale"] for one in "kv")
            return super().update(to_fp8(keys, k_scale), to_fp8(values, v_scale), layer, *args, **kwargs)

    return Rounding(config=model.config)


def with_stored_experts(model, folder):
    """Give a model the values of the routed experts of `folder`, which are int8 with a scale for each row."""
    tensors = load_all(folder)
    for name, experts in model.named_modules():
        for index in range(len(experts.down_proj) if name.endswith(".experts") else 0):
            gate, up, down = (_int8_weight(tensors, f"{name}.{index}.{one}_proj") for one in ("gate", "up", "down"))
            experts.gate_up_proj[index], experts.down_proj[index] = torch.cat([gate, up]), down
    return model


def _int8_weight(tensors, module):
    codes = tensors[f"{module}.weight_packed"].view(torch.uint8).float() - 128
    scales = tensors[f"{module}.weight_scale"].float()
    return codes * scales.repeat_interleave(codes.shape[1] // scales.shape[1], dim=1)
