# int8 weights and activations, static in attention and dynamic in experts and dense MLPs, like Huawei's W8A8 releases
scheme: w8a8
dense: w8a8
modules:
  attention: {scheme: w8a8, static_activations: true}
engine: vllm-ascend
target: ascend
