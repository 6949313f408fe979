"""The vLLM plug-in, with which `vllm serve` runs a checkpoint's routed experts by `moeq.FusedMoE`.

vLLM calls `register` in every process and for every model, so nothing heavy is imported until a model is moeq's.
"""
