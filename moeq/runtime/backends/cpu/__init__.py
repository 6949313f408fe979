"""The cpu backend: matmuls straight from packed weights, compiled by LLVM for the processor's vector instructions."""
