# NVFP4 weights and activations in all MLPs, and an FP8 KV cache, like NVIDIA's NVFP4 releases
scheme: nvfp4
format: modelopt
kv_cache: fp8
calibration: default  # or your own text; it also sets the activation and cache scales
modules:
  dense: nvfp4
  shared: nvfp4
# NVIDIA's wider recipes add `o_proj: nvfp4`, or `attention: nvfp4`.
