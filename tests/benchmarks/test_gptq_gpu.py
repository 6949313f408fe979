"""The benchmark of a layer's calibration, on a small layer."""

from benchmarks import gptq_gpu
from benchmarks.generated import DEEPSEEK_V3

SMALL = DEEPSEEK_V3 | {
    "vocab_size": 1000,
    "hidden_size": 256,
    "moe_intermediate_size": 128,
    "n_routed_experts": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}


def test_it_smooths_and_rounds_the_layer(capsys):
    gptq_gpu.main(SMALL, ["--device", "cpu", "--tokens", "1024", "--experts", "3"])
    printed = capsys.readouterr().out
    assert "GPTQ of 3 experts" in printed and "Smoothed: True" in printed
