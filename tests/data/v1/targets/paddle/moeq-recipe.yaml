# Makes this checkpoint again: moeq quantize MODEL --recipe THIS_FILE
version: 1
scheme: w4a8
group_size: 0
target: paddle
