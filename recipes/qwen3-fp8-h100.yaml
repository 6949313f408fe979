# Qwen3-MoE in block FP8, for vLLM on H100
scheme: fp8-block
engine: vllm
target: hopper
# Add --tp N to have moeq check first that the experts divide among N GPUs.
