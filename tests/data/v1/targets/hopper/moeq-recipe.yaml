# Makes this checkpoint again: moeq quantize MODEL --recipe THIS_FILE
version: 1
scheme: w4a16
group_size: 32
target: hopper
