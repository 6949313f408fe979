# int8 weights and activations in experts, attention and dense MLPs, like Huawei's W8A8 releases
scheme: w8a8
dense: w8a8  # dynamic in attention too, where Huawei's own are static
engine: vllm-ascend
target: ascend
