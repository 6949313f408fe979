# NVFP4 weights and activations, by GPTQ, for TensorRT-LLM, vLLM or SGLang on Blackwell
scheme: nvfp4
format: modelopt
calibration: default  # or your own text; it also sets the activation scales
method: gptq
