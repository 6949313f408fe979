# Makes this checkpoint again: moeq quantize MODEL --recipe THIS_FILE
version: 1
scheme: fp8-tensor
target: blackwell-trtllm
