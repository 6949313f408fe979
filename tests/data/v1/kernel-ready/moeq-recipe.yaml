# Makes this checkpoint again: moeq quantize MODEL --recipe THIS_FILE
version: 1
scheme: w8a8
target: rocm
tp: 2
max_shard_size: 20000
layers:
  '1': fp8-channel
