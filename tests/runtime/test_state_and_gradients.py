"""What FusedMoE does as a torch module: its state, and its gradients."""

from copy import deepcopy

import pytest
import torch
from safetensors.torch import load_file, save_file

from moeq import FusedMoE, MoeqError
from moeq.formats.schemes import SCHEMES

E, H, INTERMEDIATE, T = 4, 64, 64, 5


def randn(seed, *size):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed)) * size[-1] ** -0.5


def tensors(seed, experts=E):
    weights = [randn(seed + at, experts, INTERMEDIATE, H) for at in range(3)]
    return weights, randn(seed + 3, experts, H)


def layer(scheme, seed=0, experts=E, dtype=torch.float32, **options):
    weights, router = tensors(seed, experts)
    if scheme == "nvfp4":
        options["input_scales"] = 0.01, 0.01
    return FusedMoE.from_tensors(
        *(w.to(dtype) for w in weights), scheme=scheme, top_k=2, router_weight=router, **options
    )


X = 8 * randn(99, T, H)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_state_goes_through_safetensors_into_its_own_scheme_and_no_other(scheme, tmp_path):
    source = layer(scheme, seed=10)
    save_file(source.state_dict(), tmp_path / "state")
    state = load_file(tmp_path / "state")
    for name in SCHEMES:
        moe = layer(name)
        if name == scheme:
            moe.load_state_dict(state)
            assert torch.equal(moe(X), source(X))
        else:
            with pytest.raises(MoeqError, match=f"state is of {scheme}, but this layer is {name}"):
                moe.load_state_dict(state, strict=False)
            assert torch.equal(moe(X), layer(name)(X))


@pytest.mark.parametrize(
    ("ours", "state", "message"),
    [
        (lambda: layer(None, dtype=torch.bfloat16), lambda: layer(None, dtype=torch.float16).state_dict(), "of fp16"),
        (lambda: layer("w4a16"), lambda: layer("w4a16", group_size=64).state_dict(), "groups of 64"),
        (lambda: layer("w8a8"), lambda: layer("w8a8", input_scales=(1, 1)).state_dict(), "static"),
        (
            lambda: layer("w8a8"),
            lambda: layer("w8a8", experts=2).state_dict(),
            r"routed.gate.codes is .* \[2, 64, 64\]",
        ),
        (
            lambda: layer("w8a8"),
            lambda: {key: value for key, value in layer("fp8").state_dict().items() if "scheme" not in key},
            "no routed.scheme",
        ),
    ],
)
def test_a_state_of_another_variant_or_of_no_scheme_is_refused(ours, state, message):
    with pytest.raises(MoeqError, match=message):
        ours().load_state_dict(state(), strict=False)


def test_a_state_loads_inside_a_model_in_part_and_onto_the_meta_device():
    source, model = layer("mxfp4", seed=10), torch.nn.Sequential(layer("mxfp4"))
    state = torch.nn.Sequential(source).state_dict()
    some = {key: value for key, value in state.items() if ".down." not in key} | {"0.routed.other": X}
    report = model.load_state_dict(some, strict=False)
    assert report == (["0.routed.down.codes", "0.routed.down.scales"], ["0.routed.other"])
    assert not torch.equal(model(X), source(X))
    model.load_state_dict({key: value for key, value in state.items() if ".up." not in key}, strict=False)
    assert torch.equal(model(X), source(X))

    empty = deepcopy(model).to("meta")
    empty.load_state_dict(state, assign=True)
    assert torch.equal(empty(X), source(X))


@pytest.mark.parametrize("scheme", [name for name, scheme in SCHEMES.items() if scheme.activations])
def test_backward_through_rounded_activations_raises(scheme):
    moe, x = layer(scheme), X.clone().requires_grad_()
    out = moe(x)
    assert torch.equal(out, moe(X))
    out += x  # as a residual is added
    with pytest.raises(MoeqError, match="no gradient"):
        out.sum().backward()


def test_the_gradient_with_unrounded_activations_is_the_formulas():
    (gate, up, down), router = tensors(0)
    x = X.clone().requires_grad_()
    weights, ids = (x @ router.T).topk(2)
    gates, ups = (torch.einsum("tkih,th->tki", matrix[ids], x) for matrix in (gate, up))
    expected = torch.einsum("tkhi,tki,tk->th", down[ids], gates * gates.sigmoid() * ups, weights.softmax(-1))
    probe = randn(7, T, H)
    torch.testing.assert_close(torch.autograd.grad(layer(None)(x), x, probe), torch.autograd.grad(expected, x, probe))
