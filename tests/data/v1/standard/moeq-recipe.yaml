# Makes this checkpoint again: moeq quantize MODEL --recipe THIS_FILE
version: 1
scheme: w8a8
format: compressed-tensors
layers:
  '1': fp8-channel
