"""The loss of each scheme on one real model, which `plan` and `verify` both quote."""

USUAL_KL = {
    "fp8-tensor": {"nearest": 0.0084},
    "fp8-channel": {"nearest": 0.0085},
    "fp8-block": {"nearest": 0.0076, "gptq": 0.0063},
    "fp8-block-ue8m0": {"nearest": 0.0093},
    "mxfp8": {"nearest": 0.0093},
    "mxfp4": {"nearest": 0.0764, "gptq": 0.0391},
    "mxfp4-a8": {"nearest": 0.0800, "gptq": 0.0420},
    "mxfp4-a4": {"nearest": 0.1685, "gptq": 0.1046},
    "nvfp4-a16": {"nearest": 0.0480, "gptq": 0.0195},
    "nvfp4": {"nearest": 0.0820, "gptq": 0.0572},
    "w8a8": {"nearest": 0.0094, "gptq": 0.0054},
    "w8a16": {"nearest": 0.0034},
    "w4a8": {"nearest": 0.0986, "gptq": 0.0483},
    "w4a8-fp8": {"nearest": 0.0990, "gptq": 0.0454},
    "w4a16": {"nearest": 0.0979, "gptq": 0.0431},
}
"""Each scheme's KL on granite-3.1-1b-a400m and wikitext, by method. A test holds it to docs/accuracy.md."""
