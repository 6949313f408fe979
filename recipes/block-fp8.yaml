# Block FP8 for experts, attention and dense MLPs, as DeepSeek and Qwen release their models
scheme: fp8-block
dense: fp8-block
format: fp8
