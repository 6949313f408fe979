# int4 weights and int8 activations, by GPTQ, for vllm-ascend on 910B or A3
scheme: w4a8
group_size: 0  # its kernel takes one scale per row, which nearest rounding serves poorly
engine: vllm-ascend
target: ascend
calibration: default
method: gptq
# To spare the layers that lose most, name them:
# layers:
#   0-2: w8a8
