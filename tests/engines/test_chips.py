"""`--target` and `--gpu` take a chip's name as people write it, and promise only what that chip does."""

import pytest
import yaml

import moeq
from moeq.engines.chips import ARCHITECTURES, CHIPS, chips_named, gpu_named, kernel_target_named
from moeq.engines.gpus import GPU_ALIASES, GPUS
from moeq.formats.targets import TARGETS


@pytest.mark.parametrize(
    ("typed", "gpu", "target"),
    [
        ("a100", "A100 80 GB", "ampere"),
        ("NVIDIA A100-SXM4-40GB", "A100 40 GB", "ampere"),
        ("a100_40g", "A100 40 GB", "ampere"),
        ("A10G", "A10G 24 GB", "ampere"),
        ("L40S", "L40S 48 GB", "ada"),
        (" RTX 4090 ", "RTX 4090 24 GB", "ada"),
        ("NVIDIA GeForce RTX 4090", "RTX 4090 24 GB", "ada"),
        ("4090 48 GB", "RTX 4090 48 GB", "ada"),
        ("NVIDIA RTX 6000 Ada Generation", "RTX 6000 Ada 48 GB", "ada"),
        ("sm_89-20gb", "Ada 20 GB", "ada"),
        ("NVIDIA H100 80GB HBM3", "H100 80 GB", "hopper"),
        ("H100-NVL", "H100 NVL 94 GB", "hopper"),
        ("h200", "H200 141 GB", "hopper"),
        ("cuda", "H100 80 GB", "hopper"),
        ("B200", "B200 180 GB", "blackwell"),
        ("blackwell_trtllm", "B200 180 GB", "blackwell-trtllm"),
        ("rtx5090", "RTX 5090 32 GB", "sm120"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTX PRO 6000 96 GB", "sm120"),
        ("AMD Instinct MI300X", "MI300X 192 GB", "rocm-mi300"),
        ("mi300", "MI300X 192 GB", "rocm-mi300"),
        ("MI355", "MI355X 288 GB", "rocm"),
        ("gfx950", "MI355X 288 GB", "rocm"),
        ("910b", "910B 64 GB", "ascend"),
        ("Ascend910B3", "910B 64 GB", "ascend"),
    ],
)
def test_names_as_people_write_them(typed, gpu, target):
    assert (str(gpu_named(typed)), kernel_target_named(typed).name) == (gpu, target)
    assert chips_named(typed) == (gpu_named(typed).chip,)


def test_every_name_leads_to_itself():
    assert all(kernel_target_named(name) is target for name, target in TARGETS.items())
    assert all(chips_named(chip) == chips_named(label) == (chip,) for chip, label in CHIPS.items())
    assert all(gpu_named(name) == gpu_named(str(gpu)) == gpu for name, gpu in GPUS.items())
    assert set(GPU_ALIASES.values()) <= GPUS.keys() and set(ARCHITECTURES.values()) <= CHIPS.keys()


@pytest.mark.parametrize(("typed", "words"), [("h2000", "Did you mean h200"), ("V100", "Older"), ("80gb", "Choose")])
@pytest.mark.parametrize("look_up", [chips_named, gpu_named, kernel_target_named])
def test_an_unknown_name_is_refused_with_the_known_ones(look_up, typed, words):
    with pytest.raises(moeq.MoeqError, match=words):
        look_up(typed)


def test_a_chip_is_promised_only_what_it_does(tiny, tmp_path):
    def served(**flags):
        return moeq.quantize(tiny, tmp_path / "out", dry_run=True, **flags)["served"]

    assert "16-bit activations" in served(scheme="fp8", engine="vllm", target="a100")["note"]
    assert served(scheme="fp8", engine="vllm", target="L40S")["note"] is None
    assert served(scheme="w8a8", target="RTX 4090")["hardware"] == "Ada"
    for flags, words in [
        ({"scheme": "fp8", "target": "a100"}, "ampere has no kernel for fp8-channel"),
        ({"scheme": "fp8", "engine": "sglang", "target": "a100"}, "on Ampere"),
        ({"scheme": "w4a8-fp8", "engine": "vllm", "target": "l40s"}, "on Ada"),
        ({"scheme": "mxfp8", "engine": "vllm", "target": "rtx5090"}, "on SM120"),
        ({"scheme": "mxfp8", "target": "Ascend 950"}, "Add --engine"),
    ]:
        with pytest.raises(moeq.MoeqError, match=words):
            served(**flags)


def test_every_spelling_makes_one_checkpoint_that_verify_and_convert_take(tiny, tmp_path):
    out = tmp_path / "out"
    moeq.quantize(tiny, out, scheme="fp8", engine="vllm", target="GeForce RTX 4090")
    assert yaml.safe_load((out / "moeq-recipe.yaml").read_text())["target"] == "rtx4090"
    assert moeq.quantize(tiny, out, recipe={"scheme": "fp8", "engine": "vllm", "target": "4090"})["up_to_date"]
    assert moeq.verify(out, quick=True)["hardware"] == "Ada"
    assert moeq.verify(out, quick=True, target="A100-40GB")["hardware"] == "Ampere"
    assert moeq.convert(out, tmp_path / "amd", target="MI300X")["target"] == "rocm-mi300"
