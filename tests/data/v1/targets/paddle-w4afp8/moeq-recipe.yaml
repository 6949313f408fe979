# Makes this checkpoint again: moeq quantize MODEL --recipe THIS_FILE
version: 1
scheme: w4a8-fp8
target: paddle
