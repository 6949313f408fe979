# DeepSeek-V3 or R1, from its FP8 release to MXFP4, for vLLM on MI355
scheme: mxfp4-a4  # gfx950 multiplies FP4 by FP4
engine: vllm
target: rocm
tp: 8
# The FP8 source is decoded one expert at a time, and its FP8 attention is kept as it is.
# To spare the layers that lose most, name them:
# layers:
#   58-60: fp8-channel
