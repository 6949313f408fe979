# int8 weights and activations, for vllm-ascend on 910B or A3
scheme: w8a8
engine: vllm-ascend
target: ascend
