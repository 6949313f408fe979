"""A whole model, stored anew in some publisher's way, is run as the model that transformers built."""

import json
import re

import pytest
import torch

import moeq
from moeq.modeling.text.tokenizer import load_tokenizer
from tests.support.interop import relative_error
from tests.support.models import tiny_model
from tests.support.texts import PROSE
from tests.support.tiny import load_all, save_checkpoint

EXPERT = re.compile(r"(.*)\.experts\.(\d)\.(\w+)\.weight")
STEP = 2.0**-8


def stacks_of(tensors):
    """Takes the experts out of `tensors`, and yields each block with its stacks of gate, up and down."""
    for block in {match[1] for match in map(EXPERT.match, tensors) if match}:
        names = [[f"{block}.experts.{e}.{stem}_proj.weight" for e in range(4)] for stem in ("gate", "up", "down")]
        yield block, *(torch.stack([tensors.pop(name) for name in stack]) for stack in names)


def fused_fp8(tensors):
    for block, gate, up, down in stacks_of(tensors):
        for stem, stack in {"gate_up_proj": torch.cat([gate, up], 1), "down_proj": down}.items():
            tensors[f"{block}.experts.{stem}"] = (stack.mT / STEP).to(torch.float8_e4m3fn).contiguous()
            tensors[f"{block}.experts.{stem}_weight_scale"] = torch.tensor(STEP)


def mlx(tensors):
    for block, *stacks in stacks_of(tensors):
        for stem, stack in zip(("gate", "up", "down"), stacks, strict=True):
            tensors[f"{block}.switch_mlp.{stem}_proj.weight"] = stack


def fnuz(tensors):
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors |= {name: (tensors[name] / STEP).to(torch.float8_e4m3fnuz), f"{name}_scale": torch.tensor(STEP)}


def merged(tensors):
    tensors |= {name: tensor.half() for name, tensor in tensors.items() if ".experts.1." in name}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its projections are multiples of `STEP` that every type above holds exactly."""
    model = tiny_model("qwen3_moe", folder := tmp_path_factory.mktemp("model"), experts=4, layers=1, tokenizer=True)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "_proj" in name:
                weight.copy_((weight / STEP / 8).round().clamp(-15, 15) * STEP * 8)
    model.save_pretrained(folder)
    return model.float(), folder


@pytest.mark.parametrize("store", [fused_fp8, mlx, fnuz, merged])
def test_it_is_loaded_calibrated_and_verified(model, store, tmp_path):
    model, folder = model
    store(tensors := load_all(folder))
    source = save_checkpoint(tmp_path / "in", tensors, json.loads((folder / "config.json").read_text()))
    for file in folder.glob("tokenizer*"):
        (source / file.name).write_bytes(file.read_bytes())
    (text := tmp_path / "text.txt").write_text(PROSE)

    x = torch.randn(1, 16, 64, generator=torch.Generator().manual_seed(0))
    moe = moeq.FusedMoE.from_checkpoint(source, layer=0, device="cpu")
    bound = 2**-3 if store is fused_fp8 else 1e-5  # FP8 experts round their inputs twice, by up to 2^-4 each
    assert relative_error(moe(x), model.model.layers[0].mlp(x).detach()) < bound

    moeq.quantize(source, tmp_path / "out", scheme="w8a16", calibration=text)
    verdict = moeq.verify(tmp_path / "out", text=text)
    ids = torch.tensor([load_tokenizer(folder).encode(PROSE.rstrip())])
    assert verdict["problems"] == []
    assert verdict["source_perplexity"] == pytest.approx(model(ids, labels=ids).loss.exp().item(), rel=1e-4)
