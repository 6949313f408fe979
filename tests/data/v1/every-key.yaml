version: 1
scheme: w4a8
group_size: 64
static_activations: true
shared_experts: true
method: search
calibration: default
calibration_tokens: 1024
bits: 5.5
target: hopper
engine: vllm
format: compressed-tensors
tp: 2
max_shard_size: 4GiB
layers:
  0-1: bf16
  3: {scheme: w4a8, group_size: 0}
