# Makes this checkpoint again: moeq quantize MODEL --recipe THIS_FILE
version: 1
scheme: nvfp4-a16
target: blackwell
