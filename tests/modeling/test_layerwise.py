import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError, RunError
from moeq.modeling import adapter, layerwise, meta_model
from moeq.modeling.failures import UnsupportedModel
from moeq.modeling.layerwise import HiddenStates, LayerwiseModel, run_in_pieces
from tests.support.models import tiny_model

WINDOWS = torch.randint(250, (5, 12), generator=torch.Generator().manual_seed(0))
FLOAT32 = {"rtol": 1e-4, "atol": 1e-4}  # logits of unit size, from sums of a few hundred products in another order


@pytest.fixture(autouse=True)
def three_batches(monkeypatch):
    monkeypatch.setattr(layerwise, "BATCH_TOKENS", 24)


@pytest.fixture
def loaded(tmp_path):
    return tiny_model("qwen2_moe", tmp_path, layers=3, dtype=torch.float32)


def open_model(folder):
    return LayerwiseModel(Checkpoint.open(folder))


def all_logits(run):
    chunks = list(run.logits(chunk_tokens=16))
    tokens = torch.cat([chunk.tokens for chunk in chunks])
    assert sorted(tokens.tolist()) == list(range(WINDOWS.numel()))
    return torch.cat([chunk.values for chunk in chunks])[tokens.argsort()].unflatten(0, WINDOWS.shape)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_activations_hold_all_tokens_and_only_their_layer_is_in_memory(loaded, tmp_path):
    seen = []
    for layer in loaded.model.layers:
        layer.mlp.experts.register_forward_pre_hook(lambda _, inputs: seen.append(inputs))
    loaded(WINDOWS)
    model = open_model(tmp_path)
    with model.start(WINDOWS) as run:
        for index, (activations, inputs) in enumerate(zip(run, seen, strict=True)):
            torch.testing.assert_close(
                (activations.x, activations.topk_ids, activations.topk_weights), inputs, **FLOAT32
            )
            held = [any(not p.is_meta for p in layer.parameters()) for layer in model.meta_model.layers]
            assert held == [other == index for other in range(3)]


def test_passes_take_turns_and_restart_with_one_layer_changed(loaded, tmp_path):
    plain = loaded(WINDOWS).logits
    loaded.model.layers[1].mlp.experts.register_forward_hook(lambda _, __, output: output * 0)
    changed = loaded(WINDOWS).logits
    assert (changed - plain).abs().max() > 0.1
    model = open_model(tmp_path)
    with model.start(WINDOWS) as first, model.start(WINDOWS) as second:
        saved = [activations.hidden_states for activations, _ in zip(first, second, strict=True)]
        torch.testing.assert_close(all_logits(first), plain, **FLOAT32)
        torch.testing.assert_close(all_logits(second), plain, **FLOAT32)
    with model.start(WINDOWS, saved[1]) as run:
        activations = next(iter(run))
        assert activations.layer.index == 1
        activations.output = torch.zeros_like(activations.x)
        torch.testing.assert_close(all_logits(run), changed, **FLOAT32)


def test_gradients_taken_layer_by_layer_equal_autograd_on_the_whole_model(loaded, tmp_path):
    kept = []
    loaded.model.layers[0].register_forward_hook(lambda _, __, output: kept.append(output))
    (expected,) = torch.autograd.grad(loaded(WINDOWS).logits.sin().sum(), kept)

    def leaves(saved):
        return HiddenStates(saved.layer_index, [output.detach().requires_grad_() for output in saved.outputs])

    model = open_model(tmp_path)
    with model.start(WINDOWS) as run:
        entrances = [leaves(activations.hidden_states) for activations in run if activations.layer.index] + [
            leaves(run.hidden_states)
        ]
    with model.start(WINDOWS, entrances[-1], gradients=True) as run:
        for chunk in run.logits():
            chunk.values.sin().sum().backward(retain_graph=True)
    for before, after in [entrances[1:], entrances[:2]]:
        with model.start(WINDOWS, before, until=after.layer_index, gradients=True) as run:
            assert len(list(run)) == 1
            torch.autograd.backward(run.hidden_states.outputs, [output.grad for output in after.outputs])
    torch.testing.assert_close(torch.cat([output.grad for output in entrances[0].outputs]), expected, atol=1e-3, rtol=0)


def test_targets_are_the_next_tokens(loaded, tmp_path):
    with open_model(tmp_path).start(WINDOWS) as run:
        values, targets, _ = map(torch.cat, zip(*run.logits(10), strict=True))
    torch.testing.assert_close(torch.nn.functional.cross_entropy(values, targets), loaded(WINDOWS, labels=WINDOWS).loss)


def test_leaving_early_unwinds_the_forwards_and_ends_their_thread(loaded, tmp_path):
    model, unwound = open_model(tmp_path), []
    forward = model.meta_model.decoder.forward

    def watched(**inputs):
        try:
            return forward(**inputs)
        finally:
            unwound.append(threading.current_thread())

    model.meta_model.decoder.forward = watched
    with model.start(WINDOWS) as run:
        next(iter(run))
        assert not unwound
    assert len(unwound) == 3
    assert not any(thread.is_alive() for thread in unwound)


def test_a_pass_can_be_advanced_from_any_thread(loaded, tmp_path):
    with open_model(tmp_path).start(WINDOWS) as run:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(next, iter(run)).result()
        torch.testing.assert_close(all_logits(run), loaded(WINDOWS).logits, **FLOAT32)


def test_a_paused_pass_keeps_its_grad_mode_to_itself(loaded, tmp_path):
    model, modes = open_model(tmp_path), []
    model.meta_model.layers[1].self_attn.register_forward_hook(lambda *_: modes.append(torch.is_grad_enabled()))
    with model.start(WINDOWS, gradients=True) as first, model.start(WINDOWS) as second:
        for _ in zip(first, second, strict=True):
            assert torch.is_grad_enabled()
    assert modes == [True, True, True, False, False, False]


def test_running_in_pieces_changes_nothing():
    x, ids, weights, sizes = torch.randn(10, 4), torch.arange(20).view(10, 2), torch.rand(10, 2), []

    def experts(x, ids, weights):
        sizes.append(len(x))
        return x * (ids * weights).sum(1, keepdim=True)

    assert torch.equal(run_in_pieces(experts, x, ids, weights, max_elements=32), experts(x, ids, weights))
    assert sizes == [4, 4, 2, 10]


@pytest.mark.parametrize("name", ["model.layers.2.self_attn.k_proj.bias", "lm_head.weight"])
def test_a_parameter_left_unloaded_is_an_error(name, loaded, tmp_path):
    tensors = load_file(tmp_path / "model.safetensors")
    save_file({key: tensor.clone() for key, tensor in tensors.items() if key != name}, tmp_path / "model.safetensors")
    with pytest.raises(MoeqError, match=f"no tensor for the model's {name}") as caught:
        list(open_model(tmp_path).start(WINDOWS))
    assert not isinstance(caught.value, UnsupportedModel)


def test_a_config_that_does_not_fit_the_tensors_is_an_error(loaded, tmp_path):
    edit_config(tmp_path, vocab_size=300)
    with pytest.raises(MoeqError, match=r"has shape \[258, 64\].*implies \[300, 64\]"):
        open_model(tmp_path)


def test_a_config_that_transformers_cannot_follow_is_an_error(loaded, tmp_path):
    edit_config(tmp_path, rope_parameters={"rope_type": "home_made"})
    with pytest.raises(MoeqError, match=r"transformers .* cannot .*home_made.*Restore") as caught:
        open_model(tmp_path)
    assert not isinstance(caught.value, UnsupportedModel)


def test_a_failure_in_the_forward_is_a_run_error(loaded, tmp_path):
    model = open_model(tmp_path)
    model.meta_model.layers[1].self_attn.forward = lambda **_: {}["mask"]
    with pytest.raises(RunError, match=r"cannot run .*KeyError: 'mask'"), model.start(WINDOWS) as run:
        list(run)


def fill_the_cpu(*_, **__):
    torch.empty(1 << 60, dtype=torch.uint8)


def fill_a_gpu(*_, **__):
    raise torch.OutOfMemoryError("Tried to allocate 2.00 GiB.")


def start_one_thread_too_many(*_, **__):
    raise RuntimeError("can't start new thread")


@pytest.mark.parametrize("allocate", [fill_the_cpu, fill_a_gpu, start_one_thread_too_many])
@pytest.mark.parametrize("where", ["loading", "converting", "attention", "experts"])
def test_running_out_of_memory_is_a_memory_error(where, allocate, loaded, tmp_path, monkeypatch):
    owner, name = {
        "loading": (meta_model, "load_tensor"),
        "converting": (torch, "stack"),
        "attention": (type(loaded.model.layers[0].self_attn), "forward"),
        "experts": (layerwise, "load_packed_experts"),
    }[where]
    if where == "converting":  # transformers catches the error while it stacks a layer's experts
        monkeypatch.setattr(adapter, "expert_parameters", lambda experts, *_: experts.state_dict())
    monkeypatch.setattr(owner, name, allocate)
    with pytest.raises(MemoryError), open_model(tmp_path).start(WINDOWS) as run:
        list(run)


@pytest.mark.parametrize("twice", ["layer", "experts"])
def test_a_model_that_loops_is_refused(twice, loaded, tmp_path):
    model = open_model(tmp_path)
    layers = model.meta_model.layers
    if twice == "layer":
        layers[2] = layers[1]
    else:
        layers[1].mlp.register_forward_hook(lambda mlp, _, output: mlp.forward(output))
    with pytest.raises(MoeqError, match="runs layer 1 more than once"), model.start(WINDOWS) as run:
        list(run)


@torch.no_grad()
def test_layers_that_read_all_earlier_outputs_give_the_right_logits_and_cannot_restart(tmp_path):
    saved = tiny_model("inkling2_text", tmp_path, layers=3, dtype=torch.float32)
    expected, model = saved(input_ids=WINDOWS, use_cache=False).logits.flatten(0, 1), open_model(tmp_path)
    with model.start(WINDOWS) as run:
        all_activations, chunks = list(run), list(run.logits())
    order = torch.cat([chunk.tokens for chunk in chunks]).argsort()
    torch.testing.assert_close(torch.cat([chunk.values for chunk in chunks])[order], expected, **FLOAT32)
    with (
        pytest.raises(MoeqError, match="outputs of several layers"),
        model.start(WINDOWS, all_activations[2].hidden_states) as run,
    ):
        list(run)


def test_a_token_beyond_the_vocabulary_is_an_error(loaded, tmp_path):
    with pytest.raises(MoeqError, match="has only 258"):
        open_model(tmp_path).start(WINDOWS + 200)


def test_a_checkpoints_own_code_is_never_run(loaded, tmp_path):
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    edit_config(tmp_path, auto_map=classes, _attn_implementation="no-such-kernel")
    assert len(list(open_model(tmp_path).start(WINDOWS))) == 3
    edit_config(tmp_path, model_type="home_made")
    with pytest.raises(UnsupportedModel, match="no model of type 'home_made'"):
        open_model(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_process_whose_meta_device_allocates_is_refused(loaded, tmp_path, monkeypatch):
    """A tied head, which the files do not hold, would stay as it was built."""
    monkeypatch.setattr("torch.utils._device._device_constructors", set)
    with pytest.raises(RunError, match="meta device has no effect"):
        open_model(tmp_path)
